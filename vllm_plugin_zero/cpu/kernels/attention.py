"""Causal attention over a paged cache of shape [block, kv head, slot, K|V]."""

import math
from typing import Any

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.linear import multiply
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    at,
    load,
    pointer_to,
    scratch,
    store,
)
from vllm_plugin_zero.cpu.kernels.simd import LANES, add_weighted_rows, exp

# Positions scored at a time; the softmax runs on from span to span.
_SPAN = 256
# The context is unknown when a round is recorded, so costs assume this one.
_TYPICAL_CONTEXT = 256
_WIDE = 8 * LANES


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
def _page(pages: Any, position: int, end: int) -> tuple[Pointer, int]:
    """The entry at `position`, and how many before `end` lie in the same block."""
    head_cache, block_ids, block_stride, slot_stride, block_size = pages
    block, slot = divmod(position, block_size)
    entry = at(head_cache, block_ids[block] * block_stride + slot * slot_stride)
    return entry, min(end - position, block_size - slot)


@inlined
def _soften(scores: Pointer, count: int, peak: np.float32, cap: float) -> Any:
    """Turn scores into weights under a running maximum. Returns it and their sum."""
    if cap:
        for i in range(count):
            scores[i] = cap * math.tanh(scores[i] / cap)
    for i in range(count):
        peak = max(peak, scores[i])
    for i in range(count):
        scores[i] = exp(scores[i] - peak)
    mass = np.float32(0)
    for i in range(count):
        mass += scores[i]
    return peak, mass


@inlined
def _add_values(
    total: Pointer, weights: Pointer, values: Pointer, stride: int, run: int, size: int
) -> None:
    done = 0
    while size - done >= _WIDE:
        add_weighted_rows(at(total, done), weights, at(values, done), stride, run, _WIDE)
        done += _WIDE
    while size - done >= LANES:
        add_weighted_rows(at(total, done), weights, at(values, done), stride, run, LANES)
        done += LANES
    for i in range(done, size):
        add_weighted_rows(at(total, i), weights, at(values, i), stride, run, 1)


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
    scale: float,
    soft_cap: float,
) -> None:
    """An item is one token and one KV head, with the query heads that share it."""
    query, total = scratch(group * size, np.float32), scratch(group * size, np.float32)
    peak, mass = scratch(group, np.float32), scratch(group, np.float32)
    scores = scratch(group * _SPAN, np.float32)
    no_bias = pointer_to(0, np.float32)
    for item in range(start, stop):
        kv_head, token = divmod(item, tokens)
        sequence = _sequence_of(token, query_starts, sequences)
        end = 0
        if sequence < sequences:
            end = seq_lens[sequence] - (query_starts[sequence + 1] - 1 - token)
        pages = (
            at(cache, kv_head * head_stride),
            at(block_table, sequence * table_stride),
            block_stride,
            slot_stride,
            block_size,
        )
        for g in range(group):
            source = token * token_stride + (kv_head * group + g) * query_head_stride
            for i in range(size):
                query[g * size + i] = load(queries, source + i) * np.float32(scale)
                total[g * size + i] = 0
            peak[g], mass[g] = -np.inf, 0

        for low in range(max(end - window, 0) if window else 0, end, _SPAN):
            high = min(low + _SPAN, end)
            position = low
            while position < high:
                entry, run = _page(pages, position, high)
                into = at(scores, position - low), _SPAN
                keys = entry, slot_stride
                multiply(into, (query, size), keys, no_bias, group, run, size)
                position += run
            for g in range(group):
                top, added = _soften(at(scores, g * _SPAN), high - low, peak[g], soft_cap)
                fade = exp(peak[g] - top)
                peak[g], mass[g] = top, mass[g] * fade + added
                for i in range(size):
                    total[g * size + i] *= fade
            position = low
            while position < high:
                entry, run = _page(pages, position, high)
                for g in range(group):
                    weights = at(scores, g * _SPAN + position - low)
                    values = at(entry, size)
                    _add_values(
                        at(total, g * size), weights, values, slot_stride, run, size
                    )
                position += run

        result = at(out, (token * kv_heads + kv_head) * group * size)
        for g in range(group):
            share = np.float32(1) / mass[g] if end > 0 else np.float32(0)
            for i in range(size):
                store(result, g * size + i, total[g * size + i] * share)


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
) -> None:
    """Attend [tokens, heads, size] queries, each the tail of its sequence.

    `out` is dense and shaped like `queries`. A padding token gets zeros.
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
        float(scale),
        float(soft_cap or 0),
    )
