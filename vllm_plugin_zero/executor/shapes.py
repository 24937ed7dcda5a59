"""The shapes that rounds are recorded in. Scheduler and workers share this."""

from enum import IntEnum
from typing import NamedTuple

# Beyond these the device is the bottleneck, and a recording only costs memory.
_MAX_ROWS, _MAX_TOKENS = 256, 512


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


def max_burst_rows(max_num_seqs: int, max_num_tokens: int, num_drafts: int) -> int:
    """The largest batch that bursts."""
    # A draft model's first pass takes one token more than the target's.
    width = num_drafts + 2 if num_drafts else 1
    return min(max_num_seqs, _MAX_ROWS, min(max_num_tokens, _MAX_TOKENS) // width)


def draft_counts(num_drafts: int) -> list[int]:
    """The speculation lengths to choose from: all, half and none."""
    return sorted({num_drafts, num_drafts // 2, 0}, reverse=True)
