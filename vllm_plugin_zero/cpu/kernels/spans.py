"""Copies a few positions of a paged cache into the operands of attention's two products.

Their words are floats or, where the processor multiplies those, pairs of bfloat16.
`shift` is then 1, and otherwise 0.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.outer import transpose
from vllm_plugin_zero.cpu.kernels.pointers import (
    I16,
    PAIR,
    Pointer,
    address_of,
    at,
    load,
    pointer_to,
)
from vllm_plugin_zero.cpu.kernels.vectors import (
    LANES,
    load_as,
    load_vector,
    prefetch,
    shuffle,
    store_vector,
)

# Positions scored at a time; the softmax runs on from span to span. Spans start at
# multiples of this, so that a token's result does not depend on how it is grouped.
SPAN = 128
# Positions copied at a time, to stay in the first cache. A transposition may write past.
CHUNK, KEY_STRIDE = 4 * LANES, 5 * LANES


@inlined
def page_at(pages: Any, position: int, end: int) -> tuple[Pointer, int]:
    """The entry at `position`, and how many before `end` lie in the same block."""
    head_cache, block_ids, block_stride, slot_stride, block_size = pages
    block, slot = divmod(position, block_size)
    entry = at(head_cache, block_ids[block] * block_stride + slot * slot_stride)
    return entry, min(end - position, block_size - slot)


@intrinsic
def _copy_values(typer: Any, out: Any, first: Any, second: Any) -> Any:
    """One vector of words. Only pairs take from `second`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if out.dtype == PAIR:
            a, b = (load_as(builder, p, ir.VectorType(I16, LANES)) for p in args[1:3])
            lanes = [i // 2 + i % 2 * LANES for i in range(2 * LANES)]
            vector = shuffle(builder, a, b, lanes)
        else:
            vector = load_vector(builder, args[1], first.dtype, LANES)
        store_vector(builder, vector, args[0])

    return types.void(out, first, second), emit


@intrinsic
def _prefetch(typer: Any, pointer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        prefetch(builder, args[0])

    return types.void(pointer), emit


@inlined
def _fetch(entry: Pointer, count: int) -> None:
    for i in range(0, count, 32):
        _prefetch(at(entry, i))


@inlined
def copy_keys(keys: Pointer, pages: Any, chunk: Any, layout: Any, last: int) -> None:
    """As [word of a key, position]. `chunk` is (its start, what to copy from and to)."""
    (base, position, end), (size, in_pairs, shift), stride = chunk, layout, pages[3]
    while position < end:
        entry, run = page_at(pages, position, min(position + LANES, end))
        coming = page_at(pages, min(position + LANES, last - 1), last)[0]
        into, position = at(keys, position - base), position + run
        if in_pairs:  # Transposing whole words halves the work.
            words = pointer_to(address_of(entry), np.int32)
            for k in range(0, size // 2, LANES):
                rows = at(into, (2 * k >> shift) * KEY_STRIDE), KEY_STRIDE
                _fetch(at(coming, 4 * k * run), 4 * LANES * run)
                transpose(rows, (at(words, k), stride // 2), run - 1)
            continue
        floats = pointer_to(address_of(into), np.float32)
        for k in range(0, size & -LANES, LANES):
            _fetch(at(coming, 2 * k * run), 2 * LANES * run)
            square = at(floats, k * KEY_STRIDE), KEY_STRIDE
            transpose(square, (at(entry, k), stride), run - 1)
        for k in range(size & -LANES, size):
            for i in range(run):
                floats[k * KEY_STRIDE + i] = load(entry, i * stride + k)


@inlined
def copy_values(values: Any, pages: Any, chunk: Any, layout: Any, last: int) -> None:
    """As [word of positions, element]. `chunk` is what to copy from and to."""
    (base, end), position = chunk, chunk[0]
    (size, _, shift), stride = layout, pages[3]
    while position < end:
        entry, run = page_at(pages, position, end)
        # To keep memory busy, fetch half of the next span, or of the next head's first.
        wraps = position + SPAN >= last
        coming = page_at(pages, position % SPAN if wraps else position + SPAN, last)[0]
        skip = wraps * pages[4] * stride
        for i in range(0, run, 1 + shift):
            _fetch(at(coming, skip + (run + i) * size), size << shift)
            into = at(values[0], (position + i - base >> shift) * values[1])
            first = at(entry, i * stride + size)
            second = at(first, stride * (i + 1 < run))
            for j in range(0, size & -LANES, LANES):
                _copy_values(at(into, j), at(first, j), at(second, j))
            for j in range(size & -LANES, size):
                pointer_to(address_of(into), np.float32)[j] = load(first, j)
        position += run
