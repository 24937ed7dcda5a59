"""Agreement among tensor-parallel workers.

A rank that gave up alone would leave the others waiting in the next collective.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm.distributed.parallel_state import get_tp_group

from vllm_plugin_zero.log import logger

T = TypeVar("T")


class RankFailure(RuntimeError):
    """An action failed on only some ranks, or on all with different errors."""

    is_shared = True


class _Failure(str):
    """What a failed rank sends, whichever value the other ranks are gathering."""


def attempt(action: Callable[..., object], *args: Any) -> None:
    """Run `action`, and raise on every rank if it raised on any."""
    try:
        action(*args)
    except Exception as error:
        if not _is_shared(error):  # By a `gather` within `action`.
            gather(_Failure(repr(error)))
            vars(error)["is_shared"] = True
        raise
    gather(None)


def _is_shared(error: BaseException | None) -> bool:
    return hasattr(error, "is_shared") or bool(error and _is_shared(error.__context__))


def on_any(condition: bool) -> bool:
    return any(gather(condition))


def gather(value: T) -> list[T]:
    group = get_tp_group()
    values = [value] * group.world_size
    if group.world_size > 1:
        if isinstance(value, _Failure):  # The others may be stuck in an all-reduce.
            logger.warning("Waiting to tell the other ranks of %s", value)
        torch.distributed.all_gather_object(values, value, group.cpu_group)
    for rank, sent in enumerate(values):
        if isinstance(sent, _Failure) and values.count(sent) < len(values):
            raise RankFailure(f"rank {rank} failed with {sent}")
    return values
