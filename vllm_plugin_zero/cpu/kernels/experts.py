"""A mixture of experts that reads each chosen expert's weights once, and no others.

A *pair* is a token and one of its experts. Pairs are sorted by expert.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.linear import as_operand, multiply_columns
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    store,
)
from vllm_plugin_zero.cpu.kernels.pointwise import sigmoid
from vllm_plugin_zero.cpu.kernels.quantized.layout import RECORD_WORDS, Packed
from vllm_plugin_zero.cpu.kernels.quantized.linear import (
    PANEL_STRIPS,
    in_whole_strips,
    multiply_strips,
)
from vllm_plugin_zero.cpu.kernels.vectors import LANES
from vllm_plugin_zero.cpu.kernels.workspace import workspace

# The columns in an item. Long enough to stream, and a multiple of every tile's width.
_COLUMNS = 96
# [experts, columns, depth], and its [experts, columns] bias if it has one.
Projection = tuple[torch.Tensor | Packed, torch.Tensor | None]


class Groups(NamedTuple):
    places: torch.Tensor  # [pairs]: where each is once sorted.
    experts: torch.Tensor  # [groups]
    starts: torch.Tensor  # [groups + 1]. Groups beyond the last expert in use are empty.
    most: int


@kernel
def _sort(
    start: int, stop: int, groups: Groups, ids: Pointer, pairs: int, experts: int
) -> None:
    cursors, used = workspace(experts, np.int64), 0
    for expert in range(experts):
        cursors[expert] = 0
    for pair in range(pairs):
        cursors[ids[pair]] += 1
    groups.starts[0] = 0
    for expert in range(experts):
        if cursors[expert]:
            groups.experts[used] = expert
            groups.starts[used + 1] = groups.starts[used] + cursors[expert]
            cursors[expert], used = groups.starts[used], used + 1
    for group in range(used, groups.most):
        groups.starts[group + 1] = pairs
    for pair in range(pairs):
        groups.places[pair] = cursors[ids[pair]]
        cursors[ids[pair]] += 1


@kernel
def _spread(
    start: int,
    stop: int,
    out: Pointer,
    x: Pointer,
    stride: int,
    width: int,
    places: Pointer,
    chosen: int,
) -> None:
    for pair in range(start, stop):
        source, target = at(x, pair // chosen * stride), at(out, places[pair] * width)
        for i in range(width):
            store(target, i, load(source, i))


@kernel
def _multiply(
    start: int,
    stop: int,
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    groups: Groups,
    columns: int,
    depth: int,
) -> None:
    """An item is some columns of one group."""
    parts, item = -(-columns // _COLUMNS), start
    while item < stop:
        group, part = divmod(item, parts)
        count, row = min(stop - item, parts - part), groups.starts[group]
        rows = groups.starts[group + 1] - row
        if rows:
            first = groups.experts[group] * columns
            into, a = (at(out, row * columns), columns), (at(x, row * depth), depth)
            b, offsets = (
                (at(weight, first * depth), depth),
                at(bias, first if address_of(bias) else 0),
            )
            span = part * _COLUMNS, min((part + count) * _COLUMNS, columns)
            multiply_columns(into, a, b, offsets, rows, span, depth)
        item += count


@kernel
def _multiply_packed(
    start: int,
    stop: int,
    out: Pointer,
    records: Pointer,
    weight: Packed,
    bias: Pointer,
    groups: Groups,
    strips: int,
) -> None:
    """An item is one panel of one group."""
    parts, item, stride = -(-strips // PANEL_STRIPS), start, strips * LANES
    while item < stop:
        group, part = divmod(item, parts)
        count, row = min(stop - item, parts - part), groups.starts[group]
        rows = groups.starts[group + 1] - row
        if rows:
            first = groups.experts[group] * strips
            end = min((part + count) * PANEL_STRIPS, strips)
            multiply_strips(
                (at(out, row * stride - first * LANES), stride),
                at(records, row * weight.blocks * RECORD_WORDS),
                weight,
                bias,
                rows,
                (first + part * PANEL_STRIPS, first + end),
            )
        item += count


def _project(x: torch.Tensor, groups: Groups, projection: Projection) -> torch.Tensor:
    (weight, bias), rows = projection, len(x) // groups.most
    if isinstance(weight, Packed):

        def multiply(
            out: torch.Tensor, records: torch.Tensor, bias: Any, strips: int
        ) -> None:
            items = groups.most * -(-strips // PANEL_STRIPS)
            _multiply_packed[items, rows * PANEL_STRIPS * LANES * x.shape[1] // 2](
                out, records, weight, bias, groups, strips
            )

        return in_whole_strips(multiply, x, weight, bias, x.dtype)
    columns, depth = weight.shape[1:]
    out = x.new_empty(len(x), columns)
    _multiply[groups.most * -(-columns // _COLUMNS), rows * _COLUMNS * depth](
        out, as_operand(x, weight), weight, bias, groups, columns, depth
    )
    return out


@kernel
def _combine(
    start: int,
    stop: int,
    out: Pointer,
    y: Pointer,
    width: int,
    places: Pointer,
    weights: Pointer,
    chosen: int,
) -> None:
    sums = workspace(width, np.float32)
    for token in range(start, stop):
        for i in range(width):
            sums[i] = 0
        for pair in range(token * chosen, (token + 1) * chosen):
            source, weight = at(y, places[pair] * width), load(weights, pair)
            for i in range(width):
                sums[i] += weight * load(source, i)
        for i in range(width):
            store(out, token * width + i, sums[i])


def mix_experts(
    x: torch.Tensor,
    experts: int,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up: Projection,
    activation: Callable[[torch.Tensor], torch.Tensor],
    down: Projection,
) -> torch.Tensor:
    (tokens, width), chosen, pairs = x.shape, ids.shape[1], ids.numel()
    count, ids = min(pairs, experts), ids.contiguous()
    places, used, starts = (
        torch.empty(n, dtype=torch.int64) for n in (pairs, count, count + 1)
    )
    groups = Groups(places, used, starts, count)
    _sort[1](groups, ids, pairs, experts)

    spread, out = x.new_empty(pairs, width), x.new_empty(tokens, width)
    _spread[pairs, 2 * width](spread, x, x.stride(0), width, places, chosen)
    results = _project(activation(_project(spread, groups, up)), groups, down)
    _combine[tokens, 2 * chosen * width](
        out, results, width, places, weights.contiguous(), chosen
    )
    return out


@kernel
def _clamped_swiglu(
    start: int,
    stop: int,
    out: Pointer,
    x: Pointer,
    width: int,
    alpha: float,
    limit: float,
) -> None:
    most = np.float32(limit)
    for i in range(start * width, stop * width):
        gate, up = min(load(x, 2 * i), most), min(max(load(x, 2 * i + 1), -most), most)
        store(out, i, gate * sigmoid(gate * np.float32(alpha)) * (up + np.float32(1)))


def clamped_swiglu(
    x: torch.Tensor, alpha: float = 1.702, limit: float = 7.0
) -> torch.Tensor:
    """gpt-oss's activation, whose gates and values alternate."""
    out = x.new_empty(len(x), x.shape[1] // 2)
    _clamped_swiglu[len(x), 24 * out.shape[1]](out, x, out.shape[1], alpha, limit)
    return out
