"""Linear layers that read their weights as stored and sum in float32."""

from typing import Any

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import as_rows, kernel
from vllm_plugin_zero.cpu.kernels.matrices import dot_products, part
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    scratch,
    store,
)
from vllm_plugin_zero.cpu.kernels.pointwise import to_float32
from vllm_plugin_zero.cpu.kernels.results import new_result
from vllm_plugin_zero.cpu.kernels.tall import LEAST_SIDE, multiply_tall
from vllm_plugin_zero.cpu.kernels.vectors import HAS_BFLOAT16_PAIRS, LANES

# A register tile's columns, for 1, 2, 3 and 4 rows.
_TILE_WIDTHS = 4, 4, 4, 3
_TILE_VALUES = len(_TILE_WIDTHS) * max(_TILE_WIDTHS)
_PANEL_ROWS, _PANEL_COLUMNS = 64, 24
_PANEL_VALUES = _PANEL_ROWS * _PANEL_COLUMNS
_stream_product = dot_products([*_TILE_WIDTHS], lead=256)
# AVX-512 has twice the registers.
_panel_product = dot_products([4, 4, 4, 6 if LANES == 16 else 3], reach=1)


@inlined
def _stream(
    out: Any, x: Any, weight: Any, bias: Pointer, rows: int, span: Any, depth: int
) -> None:
    """A core reads several long streams faster than one, so a tile takes its columns
    from as many equal parts of the span."""
    streams, (first, end) = _TILE_WIDTHS[rows - 1], span
    sums, apart = scratch(_TILE_VALUES, np.float32), -(-(end - first) // streams)
    for column in range(first, first + apart):
        width = -(-(end - column) // apart)
        b = at(weight[0], column * weight[1]), apart * weight[1]
        _stream_product((sums, streams), x, b, b[0], rows, width, depth)
        for c in range(width):
            place = column + c * apart
            for r in range(rows):
                value = sums[r * streams + c]
                if address_of(bias):
                    value += load(bias, place)
                store(out[0], r * out[1] + place, value)


@inlined
def _panel(
    out: Any, x: Any, weight: Any, bias: Pointer, rows: int, span: Any, depth: int
) -> None:
    """A panel's weights stay in cache for all rows."""
    sums, column, width = scratch(_PANEL_VALUES, np.float32), span[0], span[1] - span[0]
    b = part(weight, column, 0)
    ahead = at(b[0], width * b[1])
    _panel_product((sums, np.int64(_PANEL_COLUMNS)), x, b, ahead, rows, width, depth)
    for r in range(rows):
        values = at(sums, r * _PANEL_COLUMNS)
        if address_of(bias):
            for c in range(width):
                values[c] += load(bias, column + c)
        for c in range(width):
            store(out[0], r * out[1] + column + c, values[c])


@kernel
def _streams(
    start: int,
    stop: int,
    out: Pointer,
    x: Pointer,
    x_stride: int,
    weight: Pointer,
    weight_stride: int,
    bias: Pointer,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """For rows that fit one tile, where memory sets the pace. An item is one tile."""
    streams = _TILE_WIDTHS[rows - 1]
    span = start * streams, min(stop * streams, columns)
    _stream(
        (out, columns), (x, x_stride), (weight, weight_stride), bias, rows, span, depth
    )


@kernel
def _panels(
    start: int,
    stop: int,
    out: Pointer,
    x: Pointer,
    x_stride: int,
    weight: Pointer,
    weight_stride: int,
    bias: Pointer,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """An item is one panel of the output."""
    panels_across = -(-columns // _PANEL_COLUMNS)
    for panel in range(start, stop):
        row = panel // panels_across * _PANEL_ROWS
        column = panel % panels_across * _PANEL_COLUMNS
        into, a = (at(out, row * columns), columns), (at(x, row * x_stride), x_stride)
        span = column, min(column + _PANEL_COLUMNS, columns)
        _panel(
            into,
            a,
            (weight, weight_stride),
            bias,
            min(_PANEL_ROWS, rows - row),
            span,
            depth,
        )


@inlined
def multiply_columns(
    out: Any, x: Any, weight: Any, bias: Pointer, rows: int, span: Any, depth: int
) -> None:
    """`linear` for the columns in `span`. A matrix is (pointer, row stride)."""
    if rows <= len(_TILE_WIDTHS):
        _stream(out, x, weight, bias, rows, span, depth)
        return
    for row in range(0, rows, _PANEL_ROWS):
        into, a = part(out, row, 0), part(x, row, 0)
        for column in range(span[0], span[1], _PANEL_COLUMNS):
            columns = column, min(column + _PANEL_COLUMNS, span[1])
            _panel(into, a, weight, bias, min(_PANEL_ROWS, rows - row), columns, depth)


def _as_pairs(x: torch.Tensor, weight: torch.Tensor) -> bool:
    return HAS_BFLOAT16_PAIRS and x.dtype == weight.dtype == torch.bfloat16


def _is_tall(x: torch.Tensor, weight: torch.Tensor) -> bool:
    (rows, depth), columns = x.shape, weight.shape[0]
    if min(rows, columns) < LEAST_SIDE:
        return False
    if not _as_pairs(x, weight):
        return depth % LANES == 0
    places = x.stride(0), x.storage_offset(), weight.stride(0), weight.storage_offset()
    return depth % (2 * LANES) == 0 and not any(place % 2 for place in places)


def as_operand(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Several rows are widened once, instead of once for each tile of weights."""
    ready = _as_pairs(x, weight) or len(x) <= 1 or x.dtype == torch.float32
    return x if ready else to_float32(x)


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`torch.nn.functional.linear`, with the result in the dtype of `x`."""
    columns, depth = weight.shape
    if x.shape[-1] != depth:
        raise ValueError(f"cannot multiply {tuple(x.shape)} by {tuple(weight.shape)}")
    out = new_result((*x.shape[:-1], columns), x.dtype)
    x, weight = as_rows(x), as_rows(weight)
    if _is_tall(x, weight):
        if _as_pairs(x, weight):
            x, weight = x.view(torch.int32), weight.view(torch.int32)
        multiply_tall(out, x, weight, bias)
        return out
    x, rows = as_operand(x, weight), x.shape[0]
    if 0 < rows <= len(_TILE_WIDTHS):
        multiply, height, width = _streams, rows, _TILE_WIDTHS[rows - 1]
    else:
        multiply, height, width = _panels, _PANEL_ROWS, _PANEL_COLUMNS
    items = -(-rows // height) * -(-columns // width)
    multiply[items, min(rows, height) * width * depth](
        out, x, x.stride(0), weight, weight.stride(0), bias, rows, columns, depth
    )
    return out


def compile_linear(dtype: torch.dtype, has_bias: bool) -> None:
    """Compile every kernel that `linear` may choose for such a layer."""
    weight = torch.zeros((LEAST_SIDE, LEAST_SIDE), dtype=dtype)
    for rows in (1, 2, len(_TILE_WIDTHS) + 1, LEAST_SIDE):
        linear(weight[:rows], weight, weight[0] if has_bias else None)
