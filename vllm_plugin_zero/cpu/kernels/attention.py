"""Attention over a paged cache of shape [block, kv head, slot, K|V]."""

from typing import Any

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.matrices import add_product, dot_products
from vllm_plugin_zero.cpu.kernels.outer import PANEL
from vllm_plugin_zero.cpu.kernels.panel_attention import (
    PANEL_ROWS,
    attend_panels,
    panel_memory,
)
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    scratch,
    store,
)
from vllm_plugin_zero.cpu.kernels.results import new_result
from vllm_plugin_zero.cpu.kernels.simd import add_up, exp, largest
from vllm_plugin_zero.cpu.kernels.spans import SPAN, cap_scores, page_at, seen_by
from vllm_plugin_zero.cpu.kernels.vectors import LANES
from vllm_plugin_zero.cpu.kernels.workspace import workspace

# Query rows (tokens times the heads of a group) that share one pass over K and V.
_ROWS = 12
_BOUNDS = 2 * PANEL_ROWS
# The context is unknown when a round is recorded, so costs assume this one.
_TYPICAL_CONTEXT = 256
# A null pointer of the type that `visible` has, so that one version serves both.
_ALL_CAUSAL = torch.empty(0, dtype=torch.int64, device="cpu")
_score = dot_products([8, 4, 4], reach=2)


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
def _soften(scores: Pointer, count: int, peak: np.float32, cap: float) -> np.float32:
    """Turn scores into weights under a running maximum, and return that."""
    cap_scores(scores, count, cap)
    peak = max(peak, largest(scores, count))
    for i in range(count):
        scores[i] = exp(scores[i] - peak)
    return peak


@inlined
def _attend_rows(work: Any, pages: Any, count: int, shape: Any, cap: float) -> None:
    """Attend `count` tokens. Each sees the positions between its two `bounds`."""
    (query, total, peak, mass, scores, bounds), (group, size) = work, shape
    rows, stride, span = count * group, pages[3], int(SPAN)  # Not a literal type.
    for i in range(rows * size):
        total[i] = 0
    begin, last = seen_by(bounds, 0, count)
    for base in range(begin - begin % span, last, span):
        low, high = max(base, begin), min(base + span, last)
        position = low
        while position < high:
            entry, run = page_at(pages, position, high)
            into = at(scores, position - base), span
            ahead = page_at(pages, min(position + run, last - 1), last)[0]
            _score(into, (query, size), (entry, stride), ahead, rows, run, size)
            position += run
        # A position's lane in the sum of the weights must not depend on `low` or `high`.
        padded = high - base + LANES - 1 & -LANES
        for row in range(rows):
            own, weights = at(bounds, row // group * 2), at(scores, row * span)
            first = min(max(own[0], low), high) - base
            stop = max(min(own[1], high) - base, first)
            for i in range(first):
                weights[i] = 0
            for i in range(stop, padded):
                weights[i] = 0
            if first < stop:
                top = _soften(at(weights, first), stop - first, peak[row], cap)
                if top > peak[row]:
                    fade = exp(peak[row] - top)
                    peak[row], mass[row] = top, mass[row] * fade
                    for i in range(size):
                        total[row * size + i] *= fade
                mass[row] += add_up(weights, padded)
        position = low
        while position < high:
            entry, run = page_at(pages, position, high)
            shares = at(scores, position - base), span
            add_product((total, size), shares, (at(entry, size), stride), rows, size, run)
            position += run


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
    scale: float,
    soft_cap: float,
) -> None:
    """An item is one token and one KV head, with the query heads that share it."""
    few, many = max(_ROWS // group, 1), max(PANEL_ROWS // group, 1)
    room = -(-many * group // PANEL) * PANEL
    extra = max(panel_memory(room, size), few * group * SPAN)
    query = workspace(room * (2 * size + 2) + extra, np.float32)
    total, peak = at(query, room * size), at(query, 2 * room * size)
    mass, bounds = at(peak, room), scratch(_BOUNDS, np.int64)
    work = query, total, peak, mass, at(mass, room), bounds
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
        in_panels = end > 0 and count * group >= PANEL and size % LANES == 0
        if not in_panels:
            count = min(count, few)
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
            for i in range(size):
                query[row * size + i] = load(queries, source + i) * np.float32(scale)
            peak[row], mass[row] = -np.inf, 0
            if address_of(sinks):  # One more score in the softmax, with no value.
                peak[row], mass[row] = load(sinks, kv_head * group + row % group), 1
        pages = (
            at(cache, kv_head * head_stride),
            at(block_table, sequence * table_stride),
            block_stride,
            slot_stride,
            block_size,
        )
        if in_panels:
            attend_panels(work, pages, count, (group, size), soft_cap)
        else:
            _attend_rows(work, pages, count, (group, size), soft_cap)
        for row in range(count * group):
            head = ((token + row // group) * kv_heads + kv_head) * group + row % group
            share = np.float32(1) / mass[row] if end > 0 else np.float32(0)
            for i in range(size):
                store(out, head * size + i, total[row * size + i] * share)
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
) -> None:
    """Attend [tokens, heads, size] queries, each the tail of its sequence.

    `out` is dense and shaped like `queries`. A padding token gets zeros. `visible` may
    have each token's first position, and the one after its last.
    """
    tokens, heads, size = queries.shape
    _, kv_heads, block_size, _ = cache.shape
    group = heads // kv_heads
    _attend[tokens * kv_heads, 2 * group * size * _TYPICAL_CONTEXT](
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
