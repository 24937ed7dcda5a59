"""Judges the rounds' drafts, whose faults would cost speed and never show in a token."""

from collections import Counter

from vllm_plugin_zero.worker.self_check.made_up import MadeUpRequest

# Rounding changes a few drafts. A fault changes most of them, and at least this many.
_LEAST_MISSES = 4


class DraftTally:
    """By position among the drafts. After a miss, the later ones cannot be compared."""

    def __init__(self) -> None:
        self._hits: Counter[int] = Counter()
        self.misses: Counter[int] = Counter()

    def add(self, our: MadeUpRequest, theirs: MadeUpRequest, count: int) -> None:
        for position in range(count if our.tokens == theirs.tokens else 0):
            if our.drafts[position] != theirs.drafts[position]:
                self.misses[position] += 1
                return
            self._hits[position] += 1

    def problem(self) -> str | None:
        for position, misses in sorted(self.misses.items()):
            if misses >= _LEAST_MISSES and misses > (hits := self._hits[position]):
                return (
                    f"gave another draft {position + 1} than a stock step, "
                    f"for {misses} of {misses + hits} prompts"
                )
        return None
