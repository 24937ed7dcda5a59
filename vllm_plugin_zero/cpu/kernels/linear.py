"""Linear layers that read their weights as stored and sum in float32."""

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.launch import as_rows, kernel
from vllm_plugin_zero.cpu.kernels.matrices import dot_products
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    scratch,
    store,
)
from vllm_plugin_zero.cpu.kernels.pointwise import to_float32

# A register tile's columns, for 1, 2, 3 and 4 rows.
_TILE_WIDTHS = 4, 4, 4, 3
_TILE_VALUES = len(_TILE_WIDTHS) * max(_TILE_WIDTHS)
_PANEL_ROWS, _PANEL_COLUMNS = 64, 24
_PANEL_VALUES = _PANEL_ROWS * _PANEL_COLUMNS
_stream_product = dot_products([*_TILE_WIDTHS], lead=256)
_panel_product = dot_products([*_TILE_WIDTHS], reach=1)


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
    """For rows that fit one tile, where memory sets the pace. An item is one tile.

    A core reads several long streams faster than one, so a tile takes its columns
    from as many equal parts of the range.
    """
    streams, a = _TILE_WIDTHS[rows - 1], (x, x_stride)
    sums = scratch(_TILE_VALUES, np.float32)
    first, end, apart = start * streams, min(stop * streams, columns), stop - start
    for column in range(first, first + apart):
        width = -(-(end - column) // apart)
        b = at(weight, column * weight_stride), apart * weight_stride
        _stream_product((sums, streams), a, b, b[0], rows, width, depth)
        for c in range(width):
            place = column + c * apart
            for r in range(rows):
                value = sums[r * streams + c]
                if address_of(bias):
                    value += load(bias, place)
                store(out, r * columns + place, value)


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
    """An item is one panel of the output. Its weights stay in cache for all its rows."""
    sums = scratch(_PANEL_VALUES, np.float32)
    panels_across = -(-columns // _PANEL_COLUMNS)
    for panel in range(start, stop):
        row = panel // panels_across * _PANEL_ROWS
        column = panel % panels_across * _PANEL_COLUMNS
        height = min(_PANEL_ROWS, rows - row)
        width = min(_PANEL_COLUMNS, columns - column)
        a = at(x, row * x_stride), x_stride
        b = at(weight, column * weight_stride), weight_stride
        ahead = at(b[0], width * weight_stride)
        _panel_product(
            (sums, np.int64(_PANEL_COLUMNS)), a, b, ahead, height, width, depth
        )
        for r in range(height):
            values = at(sums, r * _PANEL_COLUMNS)
            if address_of(bias):
                for c in range(width):
                    values[c] += load(bias, column + c)
            for c in range(width):
                store(out, (row + r) * columns + column + c, values[c])


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """`torch.nn.functional.linear`, with the result in the dtype of `x`."""
    columns, depth = weight.shape
    if x.shape[-1] != depth:
        raise ValueError(f"cannot multiply {tuple(x.shape)} by {tuple(weight.shape)}")
    out = torch.empty((*x.shape[:-1], columns), dtype=x.dtype)
    x, weight = as_rows(x), as_rows(weight)
    rows = x.shape[0]
    if rows > 1 and x.dtype != torch.float32:
        x = to_float32(x)  # Once, instead of once for each tile of weights.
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
    weight = torch.zeros((1, 1), dtype=dtype)
    for rows in (1, 2, len(_TILE_WIDTHS) + 1):
        linear(weight.expand(rows, 1), weight, weight[0] if has_bias else None)
