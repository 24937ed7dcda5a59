"""The shapes that rounds are recorded in. Scheduler and workers share this."""

from collections.abc import Sequence
from typing import NamedTuple


class RoundShape(NamedTuple):
    batch_size: int  # With padding.
    drafts: int  # Proposed tokens that are verified for each request.
    options: frozenset[str] = frozenset()  # The optional stages, by name.

    @property
    def width(self) -> int:
        """Tokens scored for each request."""
        return self.drafts + 1

    @property
    def tokens(self) -> int:
        return self.batch_size * self.width


def sparse(sizes: Sequence[int]) -> list[int]:
    """Few of the ascending `sizes`, such that padding adds at most a half."""
    kept = [sizes[-1]]
    for size in reversed(sizes):
        if kept[-1] > 1.5 * size:
            kept.append(size)
    return kept[::-1]
