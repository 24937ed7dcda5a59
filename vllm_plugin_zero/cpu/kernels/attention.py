"""Attention over a paged cache of shape [block, kv head, slot, K|V]."""

import math
from typing import Any

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.matrices import add_product
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    scratch,
    store,
    typed_like,
)
from vllm_plugin_zero.cpu.kernels.results import new_result
from vllm_plugin_zero.cpu.kernels.simd import add_up, exp, largest, store_floats
from vllm_plugin_zero.cpu.kernels.spans import (
    CHUNK,
    KEY_STRIDE,
    SPAN,
    copy_keys,
    copy_values,
    page_at,
)
from vllm_plugin_zero.cpu.kernels.vectors import HAS_BFLOAT16_PAIRS, LANES
from vllm_plugin_zero.cpu.kernels.workspace import workspace

# Query rows (tokens times the heads of a group) that share one pass over K and V.
_ROWS = 192
_FEW_ROWS = 6
_BOUNDS = 2 * _ROWS
# The context is unknown when a round is recorded, so costs assume this one.
_TYPICAL_CONTEXT = 256
# A null pointer of the type that `visible` has, so that one version serves both.
_ALL_CAUSAL = torch.empty(0, dtype=torch.int64, device="cpu")
# Null pointers that give the kernel the types of its products' elements and words.
_TYPES = {
    as_pairs: [torch.empty(0, dtype=dtype, device="cpu") for dtype in dtypes]
    for as_pairs, dtypes in enumerate(
        [[torch.float32] * 2, [torch.bfloat16, torch.int32]]
    )
}


@kernel
def _write_cache(
    start: int,
    stop: int,
    cache: Pointer,
    block_stride: int,
    head_stride: int,
    slot_stride: int,
    keys: Pointer,
    key_token_stride: int,
    key_head_stride: int,
    values: Pointer,
    value_token_stride: int,
    value_head_stride: int,
    slots: Pointer,
    heads: int,
    block_size: int,
    size: int,
) -> None:
    for token in range(start, stop):
        if slots[token] < 0:
            continue
        block, slot = divmod(slots[token], block_size)
        for head in range(heads):
            entry = block * block_stride + head * head_stride + slot * slot_stride
            key = at(keys, token * key_token_stride + head * key_head_stride)
            value = at(values, token * value_token_stride + head * value_head_stride)
            for i in range(size):
                store(cache, entry + i, load(key, i))
            for i in range(size):
                store(cache, entry + size + i, load(value, i))


def write_cache(
    cache: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, slots: torch.Tensor
) -> None:
    """Store [tokens, kv heads, size] keys and values; a negative slot is skipped."""
    tokens, heads, size = keys.shape
    _write_cache[min(tokens, slots.shape[0]), 4 * heads * size](
        cache,
        *cache.stride()[:3],
        keys,
        *keys.stride()[:2],
        values,
        *values.stride()[:2],
        slots,
        heads,
        cache.shape[2],
        size,
    )


@inlined
def _sequence_of(token: int, query_starts: Pointer, sequences: int) -> int:
    """The sequence that owns `token`, or `sequences` for padding."""
    low, high = 0, sequences
    while low < high:
        middle = (low + high) // 2
        if query_starts[middle + 1] <= token:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _soften(scores: Pointer, seen: Any, state: Any, factors: Any) -> None:
    """Turn a row's scores of one span into weights, under its running maximum."""
    (first, stop), (peak, mass, total, size), (scale, cap) = seen, state, factors
    for i in range(first, stop if cap else 0):
        scores[i] = cap * math.tanh(scores[i] * scale / cap) / scale
    for i in range(first):
        scores[i] = -np.inf
    for i in range(stop, SPAN):
        scores[i] = -np.inf
    top = largest(scores, SPAN) * scale
    if top > peak[0]:
        fade = exp(peak[0] - top)
        peak[0], mass[0] = top, mass[0] * fade
        for i in range(size):
            total[i] *= fade
    offset = peak[0] if first < stop else np.float32(0)  # Not -inf minus -inf.
    for i in range(SPAN):
        scores[i] = exp(scores[i] * scale - offset)
    mass[0] += add_up(scores, SPAN)


@inlined
def _attend_rows(work: Any, pages: Any, shape: Any, layout: Any, factors: Any) -> None:
    """Each token sees the positions between its two `bounds`."""
    query, total, peak, mass, bounds, scores, copy = work
    (count, group), (size, _, shift) = shape, layout
    rows, width = count * group, size + LANES - 1 & -LANES
    span, apart = int(SPAN), int(KEY_STRIDE)  # Not literal types.
    queries = typed_like(query, copy), size >> shift
    weights = typed_like(scores, query)  # Pairs are rounded in place.
    begin, last = bounds[0], bounds[1]
    for token in range(1, count):
        begin, last = min(begin, bounds[2 * token]), max(last, bounds[2 * token + 1])
    begin = begin >> shift << shift
    for base in range(begin & -span, last, span):
        low, high = max(base, begin), min(base + span, last)
        for i in range(rows * span):
            scores[i] = 0
        for start in range(low & -CHUNK, high, CHUNK):
            chunk = start, max(start, low), min(start + CHUNK, high)
            copy_keys(copy, pages, chunk, layout, last)
            into = at(scores, start - base), span
            add_product(into, queries, (copy, apart), rows, CHUNK, size >> shift)
        for row in range(rows):
            own, place = at(bounds, row // group * 2), row * span
            first = min(max(own[0], low), high) - base
            seen = first, max(min(own[1], high) - base, first)
            state = at(peak, row), at(mass, row), at(total, row * width), width
            _soften(at(scores, place), seen, state, factors)
            if shift:
                store_floats(at(weights, place), at(scores, place), span)
        # For a few rows, copying the values would cost more than it saves.
        while rows <= _FEW_ROWS and not shift and size == width and low < high:
            entry, run = page_at(pages, low, high)
            left, right = (at(scores, low - base), span), (at(entry, size), pages[3])
            add_product((total, width), left, right, rows, width, run)
            low += run
        for start in range(low, high, CHUNK):
            end = min(start + CHUNK, high)
            copy_values((copy, width), pages, (start, end), layout, last)
            shares = typed_like(at(weights, start - base), copy), span >> shift
            depth = end - start + shift >> shift
            add_product((total, width), shares, (copy, width), rows, width, depth)


@kernel
def _attend(
    start: int,
    stop: int,
    out: Pointer,
    queries: Pointer,
    token_stride: int,
    query_head_stride: int,
    cache: Pointer,
    block_stride: int,
    head_stride: int,
    slot_stride: int,
    block_table: Pointer,
    table_stride: int,
    query_starts: Pointer,
    seq_lens: Pointer,
    sequences: int,
    tokens: int,
    kv_heads: int,
    group: int,
    size: int,
    block_size: int,
    window: int,
    ahead: int,
    visible: Pointer,
    sinks: Pointer,
    element: Pointer,
    word: Pointer,
    in_pairs: int,
    shift: int,
    scale: float,
    soft_cap: float,
) -> None:
    """An item is one token and one KV head, with the query heads that share it."""
    many, width = max(_ROWS // group, 1), size + LANES - 1 & -LANES
    room = min(many, stop - start) * group + LANES - 1 & -LANES
    total = workspace(room * (2 * width + 2 + SPAN) + width * KEY_STRIDE, np.float32)
    query, peak = (
        typed_like(at(total, room * width), element),
        at(total, 2 * room * width),
    )
    mass, bounds = at(peak, room), scratch(_BOUNDS, np.int64)
    copy = typed_like(at(mass, room * (1 + SPAN)), word)
    work = query, total, peak, mass, bounds, at(mass, room), copy
    factors = np.float32(scale), soft_cap
    item = start
    while item < stop:
        kv_head, token = divmod(item, tokens)
        sequence = _sequence_of(token, query_starts, sequences)
        end, count = 0, 1
        if sequence < sequences:
            left = query_starts[sequence + 1] - token
            end = seq_lens[sequence] - left + 1
            if end > 0:
                count = min(many, left, tokens - token, stop - item)
        for i in range(count):
            bounds[2 * i], bounds[2 * i + 1] = (
                max(end + i - window, 0) if window else 0,
                end + i,
            )
            if ahead and end > 0:
                bounds[2 * i + 1] = min(end + i + ahead, seq_lens[sequence])
            if address_of(visible) and end > 0:
                bounds[2 * i] = visible[2 * (token + i)]
                bounds[2 * i + 1] = visible[2 * (token + i) + 1]
        for row in range(count * group):
            source = (token + row // group) * token_stride
            source += (kv_head * group + row % group) * query_head_stride
            store_floats(at(query, row * size), at(queries, source), size)
            peak[row], mass[row] = -np.inf, 0
            if address_of(sinks):  # One more score in the softmax, with no value.
                peak[row], mass[row] = load(sinks, kv_head * group + row % group), 1
        for i in range(count * group * width):
            total[i] = 0
        pages = (
            at(cache, kv_head * head_stride),
            at(block_table, sequence * table_stride),
            block_stride,
            slot_stride,
            block_size,
        )
        _attend_rows(work, pages, (count, group), (size, in_pairs, shift), factors)
        for row in range(count * group):
            head = ((token + row // group) * kv_heads + kv_head) * group + row % group
            share = np.float32(1) / mass[row] if end > 0 else np.float32(0)
            for i in range(size):
                store(out, head * size + i, total[row * width + i] * share)
        item += count


def attend(
    out: torch.Tensor,
    queries: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    query_starts: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
    visible: torch.Tensor | None = None,
    causal: bool = True,
    longest: int = _ROWS,
) -> None:
    """Attend [tokens, heads, size] queries, each the tail of its sequence.

    `out` is dense and shaped like `queries`. A padding token gets zeros. `visible` may
    have each token's first position, and the one after its last. No sequence has
    more than `longest` queries.
    """
    tokens, heads, size = queries.shape
    _, kv_heads, block_size, _ = cache.shape
    group = heads // kv_heads
    in_pairs = cache.dtype == torch.bfloat16 and size % (2 * LANES) == 0
    # Two positions share a word, and must lie in one block.
    as_pairs = (
        HAS_BFLOAT16_PAIRS and in_pairs and (block_size % 2 == 0 or len(cache) == 1)
    )
    items, cost = tokens * kv_heads, 2 * group * size * _TYPICAL_CONTEXT
    _attend[items, cost, min(longest, _ROWS // group or 1)](
        out,
        queries,
        *queries.stride()[:2],
        cache,
        *cache.stride()[:3],
        block_table,
        block_table.stride(0),
        query_starts,
        seq_lens,
        query_starts.shape[0] - 1,
        tokens,
        kv_heads,
        group,
        size,
        block_size,
        window or 0,
        0 if causal else (window or tokens) - 1,
        _ALL_CAUSAL if visible is None else visible,
        sinks,
        *_TYPES[as_pairs],
        in_pairs,
        as_pairs,
        float(scale),
        float(soft_cap or 0),
    )


def attend_within(
    out: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    starts: torch.Tensor,
    scale: float,
    window: int | None = None,
    soft_cap: float | None = None,
) -> None:
    """Without a cache. A token sees its whole sequence, or `window - 1` to each side."""
    (tokens, heads, size), places = keys.shape, torch.arange(len(keys))
    cache, starts = new_result((1, heads, tokens, 2 * size), keys.dtype), starts.long()
    write_cache(cache, keys, values, places)
    sequence = torch.bucketize(places, starts[1:-1], right=True)
    first, end, reach = starts[sequence], starts[sequence + 1], window or tokens
    visible = torch.stack(
        [first.maximum(places - reach + 1), end.minimum(places + reach)], 1
    )
    whole = torch.tensor([0, tokens], dtype=torch.int32)
    attend(
        out,
        queries,
        cache,
        whole[None, :1],
        whole,
        whole[1:],
        scale,
        None,
        soft_cap,
        None,
        visible,
    )
