"""The shapes that rounds are recorded in. Scheduler and workers share this."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

# The most alternatives for a token that a round returns; also the OpenAI API's limit.
MAX_LOGPROBS = 20


class Sampling(IntEnum):
    """The recorded variants. A batch runs the highest that one of its requests needs."""

    PLAIN = 0  # Greedy or temperature.
    FILTERED = 1  # Also top-k and top-p.
    FULL = 2  # Also penalties, biases, bans, min-p and logprobs.


class RoundShape(NamedTuple):
    rows: int  # The batch, padded to its bucket.
    drafts: int  # Proposed tokens that each row has verified.
    sampling: Sampling

    @property
    def width(self) -> int:
        """Tokens scored for each row."""
        return self.drafts + 1

    @property
    def tokens(self) -> int:
        return self.rows * self.width


def draft_counts(num_drafts: int) -> list[int]:
    """The speculation lengths to choose from: all, half and none."""
    return sorted({num_drafts, num_drafts // 2, 0}, reverse=True)


def sparse(sizes: Sequence[int]) -> list[int]:
    """Few of the ascending `sizes`, such that padding adds at most a half."""
    kept = [sizes[-1]]
    for size in reversed(sizes):
        if kept[-1] > 1.5 * size:
            kept.append(size)
    return kept[::-1]
