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

# An item is one panel of the output. Its weights stay in cache for all its rows.
_PANEL_ROWS, _PANEL_COLUMNS = 64, 24
_multiply = dot_products([4, 4, 4, 3], reach=1)


@kernel
def _linear(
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
    sums = scratch(_PANEL_ROWS * _PANEL_COLUMNS, np.float32)
    panels_across = -(-columns // _PANEL_COLUMNS)
    for panel in range(start, stop):
        row = panel // panels_across * _PANEL_ROWS
        column = panel % panels_across * _PANEL_COLUMNS
        height = min(_PANEL_ROWS, rows - row)
        width = min(_PANEL_COLUMNS, columns - column)
        a = at(x, row * x_stride), x_stride
        b = at(weight, column * weight_stride), weight_stride
        # One strip of tiles has only its next tile to wait for.
        ahead = at(b[0], (4 if height <= 4 else width) * weight_stride)
        _multiply((sums, np.int64(_PANEL_COLUMNS)), a, b, ahead, height, width, depth)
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
    panels = -(-rows // _PANEL_ROWS) * -(-columns // _PANEL_COLUMNS)
    _linear[panels, min(rows, _PANEL_ROWS) * _PANEL_COLUMNS * depth](
        out, x, x.stride(0), weight, weight.stride(0), bias, rows, columns, depth
    )
    return out
