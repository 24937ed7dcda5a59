"""Chooses the number of drafts round by round, on a device that the host can read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Choice(NamedTuple):
    """The scheduler makes this, so that all tensor-parallel ranks choose alike."""

    drafts: Sequence[int]  # In ascending order.
    seconds: Sequence[float]  # Of a round with each.
    # [match length, len(drafts)]: the tokens a second that one request can expect.
    rates: np.ndarray
    budget: float  # The seconds that the burst may take.

    def best(self, matches: np.ndarray) -> int:
        """The index into `drafts`, given the match lengths of the live requests."""
        return int(self.rates.take(matches, axis=0, mode="clip").sum(0).argmax())
