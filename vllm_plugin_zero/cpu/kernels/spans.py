"""How attention walks the positions of a paged cache."""

import math
from typing import Any

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at

# Positions scored at a time; the softmax runs on from span to span. Spans start at
# multiples of this, so that a token's result does not depend on how it is grouped.
SPAN = 128


@inlined
def page_at(pages: Any, position: int, end: int) -> tuple[Pointer, int]:
    """The entry at `position`, and how many before `end` lie in the same block."""
    head_cache, block_ids, block_stride, slot_stride, block_size = pages
    block, slot = divmod(position, block_size)
    entry = at(head_cache, block_ids[block] * block_stride + slot * slot_stride)
    return entry, min(end - position, block_size - slot)


@inlined
def seen_by(bounds: Pointer, start: int, stop: int) -> tuple[int, int]:
    """The first position that any of these tokens sees, and the one after the last."""
    begin, last = bounds[2 * start], bounds[2 * start + 1]
    for token in range(start + 1, stop):
        begin, last = min(begin, bounds[2 * token]), max(last, bounds[2 * token + 1])
    return begin, last


@inlined
def cap_scores(scores: Pointer, count: int, cap: float) -> None:
    if cap:
        for i in range(count):
            scores[i] = cap * math.tanh(scores[i] / cap)
