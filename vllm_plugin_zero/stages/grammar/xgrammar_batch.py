"""Drives many of xgrammar's matchers with one call for each token position.

A mask takes xgrammar a few microseconds, and vLLM's Python around it several times
as long.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar
from xgrammar import BatchGrammarMatcher, GrammarMatcher

# With more threads, xgrammar would start them anew in each call.
_BATCH = BatchGrammarMatcher(max_threads=1)


class Native(NamedTuple):
    matcher: GrammarMatcher
    # Tokens that are left to vLLM's wrapper: padding, and those that end the grammar.
    special: frozenset[int]

    @classmethod
    def of(cls, request: Request) -> "Native | None":
        """None unless xgrammar alone decides on the request's next tokens."""
        structure = request.structured_output_request
        grammar = structure.grammar
        if not isinstance(grammar, XgrammarGrammar) or not structure.reasoning_ended:
            return None
        if grammar.is_terminated():
            return None
        return cls(grammar.matcher, frozenset([*grammar.matcher.stop_token_ids, -1]))


def accept(
    matchers: Sequence[GrammarMatcher],
    tokens: Sequence[Sequence[int]],
    after_each: Callable[[list[int], list[int]], None] | None = None,
) -> list[int]:
    """Advance each matcher until it rejects a token. Returns how many each took."""
    taken, live = [0] * len(matchers), [*range(len(matchers))]
    while live := [i for i in live if taken[i] < len(tokens[i])]:
        verdicts = _BATCH.batch_accept_token(
            [matchers[i] for i in live], [tokens[i][taken[i]] for i in live]
        )
        for i in (live := [*compress(live, verdicts)]):
            taken[i] += 1
        if live and after_each is not None:
            after_each(live, taken)
    return taken


def fill(
    masks: torch.Tensor,
    matchers: list[GrammarMatcher],
    drafts: Sequence[Sequence[int]],
    first_rows: list[int],
) -> None:
    """Each matcher's masks for its next token, and after each of its K drafts."""
    _BATCH.batch_fill_next_token_bitmask(matchers, masks, first_rows)
    if not (count := len(drafts[0])):
        return

    def fill_next(live: list[int], taken: list[int]) -> None:
        rows = [first_rows[i] + taken[i] for i in live]
        _BATCH.batch_fill_next_token_bitmask([matchers[i] for i in live], masks, rows)

    _BATCH.batch_rollback(matchers, taken := accept(matchers, drafts, fill_next))
    words = masks.numpy()
    for row, valid in zip(first_rows, taken, strict=True):
        words[row + valid + 1 : row + count + 1] = -1  # After a rejection, as in vLLM.
