"""Decides whether rounds and stock steps differ by more than rounding would explain."""

from collections import Counter
from math import isfinite

import numpy as np

from vllm_plugin_zero.worker.self_check.made_up import MadeUpRequest

# Rounding moves an unlikely token's logprob further. So for each such distance below the
# most likely token, the logprobs may differ by one more near-tie.
_TAIL_DEPTH = 10
# Rounding changes a few drafts. A fault changes most of them, and at least this many.
_LEAST_MISSES, _DRAFT_PROMPTS = 4, 12

# A trial's request after rounds, and after as many tokens of stock steps.
Pair = tuple[MadeUpRequest, MadeUpRequest]


class TokenJudge:
    """Rounding has outliers, as when it picks another expert, but a fault recurs. So a
    trial fails once `needed` of its prompts disagree, out of `2 * needed - 1`."""

    def __init__(self, float32: bool) -> None:
        # A near-tie is in logits. Rounding may reorder tokens that are closer than that.
        self._near_tie, self._needed = (0.02, 1) if float32 else (0.5, 3)
        self._strikes: Counter[str] = Counter()

    def rule(self, pairs: list[Pair], attempt: int) -> tuple[dict[str, str], bool]:
        """Returns the faults by stage, and whether more prompts must be tried."""
        faults, strikes, needed = {}, self._strikes, self._needed
        for our, theirs in pairs:
            if problem := _disagreement(our, theirs, self._near_tie):
                strikes[our.request_id] += 1
                if strikes[our.request_id] == needed:
                    faults[our.request_id] = problem
        most = max(strikes[our.request_id] for our, _ in pairs)
        prompts_left = 2 * needed - 2 - attempt
        return faults, most > 0 and most + prompts_left >= needed


class DraftJudge:
    """A wrong draft costs speed and never shows in a token, so compare the drafts."""

    def __init__(self, count: int) -> None:
        self._count, self.prompts = count, 0
        # By position among the drafts. After a miss, later drafts cannot be compared.
        self._hits: Counter[int] = Counter()
        self._misses: Counter[int] = Counter()

    @property
    def has_compared(self) -> bool:
        """Drafts are comparable only if the tokens before them are the same."""
        return bool(self._hits or self._misses)

    def rule(self, pairs: list[Pair], attempt: int) -> tuple[dict[str, str], bool]:
        self.prompts += len(pairs)
        for our, theirs in pairs:
            for position in range(self._count if our.tokens == theirs.tokens else 0):
                if our.drafts[position] != theirs.drafts[position]:
                    self._misses[position] += 1
                    break
                self._hits[position] += 1
        if self.prompts < _DRAFT_PROMPTS:
            return {}, bool(self._misses) or not self.has_compared
        for position, misses in sorted(self._misses.items()):
            if misses >= _LEAST_MISSES and misses > (hits := self._hits[position]):
                fault = (
                    f"gave another draft {position + 1} than a stock step, "
                    f"for {misses} of {misses + hits} prompts"
                )
                return {"drafter": fault}, False
        return {}, False


def _disagreement(
    our: MadeUpRequest, theirs: MadeUpRequest, near_tie: float
) -> str | None:
    """What the rounds did that a near-tie does not excuse."""
    if len(our.tokens) < 2:
        return "gave no token"
    for token, mask in zip(our.tokens, our.masks, strict=False):
        if our.params.top_k == 1 and mask != [token]:
            return f"gave token {token} the sampling mask {mask}"
    # Near-ties swap a few experts, but another token's experts would nearly all differ.
    if our.experts and our.tokens[0] == theirs.tokens[0]:
        shared = np.mean(np.sort(our.experts[0]) == np.sort(theirs.experts[0]))
        if shared < 0.25:
            return "returned other experts than a stock step"
    for at, (token, expected) in enumerate(zip(our.tokens, theirs.tokens, strict=True)):
        scores = theirs.logprobs[at]
        best = scores[expected]
        # A token that is not listed is at least as unlikely as all that are.
        gap = best - scores.get(token, min(scores.values()))
        if gap > near_tie and theirs.params.logprobs:
            return (
                f"chose token {token} where a stock step chose {expected}, "
                f"whose logit is at least {gap:.2f} higher"
            )
        if token != expected:
            break  # From here on their contexts differ.
        for listed, value in (our.logprobs[at] if our.logprobs else {}).items():
            if not _is_rounding(
                value, stock := scores.get(listed, value), best, near_tie
            ):
                return (
                    f"gave a logprob of {value:.2f} where a stock step gave {stock:.2f}"
                )
    if our.tokens == theirs.tokens and len(our.tokens) < our.least_tokens:
        return "accepted none of the drafts that were right"
    return None


def _is_rounding(value: float, stock: float, best: float, near_tie: float) -> bool:
    """Whether two logprobs of one token agree. `best` is the most likely token's."""
    if not (isfinite(value) and isfinite(stock)):
        return bool(np.array_equal(value, stock, equal_nan=True))
    depth = max(best - max(value, stock), 0)
    return abs(value - stock) <= near_tie * (1 + depth / _TAIL_DEPTH)
