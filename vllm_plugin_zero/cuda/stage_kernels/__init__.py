"""The Triton kernels of the stage that each module is named after."""

from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import triton


def one_warp(lanes: str | None = None) -> Any:
    """Run each program as one warp, so that its loads precede its stores.

    The kernel's `BLOCK` covers the argument, or field of one, that `lanes` names.
    """
    values: dict[str, Any] = {"num_warps": lambda _: 1}
    if lanes is not None:
        size = attrgetter(lanes)
        values["BLOCK"] = lambda a: triton.next_power_of_2(size(SimpleNamespace(**a)))
    return triton.heuristics(values)
