"""Linear layers that read their weights as stored and sum in float32."""

from typing import Any

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import as_rows, kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, address_of, at, load, store
from vllm_plugin_zero.cpu.kernels.pointwise import to_float32
from vllm_plugin_zero.cpu.kernels.simd import dot_tile

# An item is one panel of the output. Its weights stay in cache for all its rows.
_PANEL_ROWS, _PANEL_COLUMNS = 64, 24


def _strip(height: int, width: int) -> Any:
    """Build the loop that fills `height` output rows, `width` columns at a time."""

    @inlined
    def strip(out: Any, a: Any, b: Any, bias: Pointer, columns: int, depth: int) -> None:
        (out, out_stride), (a, a_stride), (b, b_stride) = out, a, b
        biased = address_of(bias) != 0
        whole = columns - columns % width
        for first in range(0, whole, width):
            tile = at(b, first * b_stride)
            sums = dot_tile(a, a_stride, tile, b_stride, depth, height, width)
            for c in range(width):
                shift = load(bias, first + c) if biased else np.float32(0)
                for r in range(height):
                    store(out, r * out_stride + first + c, sums[r * width + c] + shift)
        for c in range(whole, columns):
            last = dot_tile(a, a_stride, at(b, c * b_stride), 0, depth, height, 1)
            shift = load(bias, c) if biased else np.float32(0)
            for r in range(height):
                store(out, r * out_stride + c, last[r] + shift)

    return strip


# Each tile's sums and operands fit the 16 vector registers of AVX2.
_four_rows, _three_rows = _strip(4, 3), _strip(3, 3)
_two_rows, _one_row = _strip(2, 4), _strip(1, 4)


@inlined
def multiply(
    out: Any, a: Any, b: Any, bias: Pointer, rows: int, columns: int, depth: int
) -> None:
    """`out = a @ b.T + bias`, each matrix given as (pointer, row stride)."""
    for row in range(0, rows, 4):
        out_rows = at(out[0], row * out[1]), out[1]
        a_rows = at(a[0], row * a[1]), a[1]
        if rows - row >= 4:
            _four_rows(out_rows, a_rows, b, bias, columns, depth)
        elif rows - row == 3:
            _three_rows(out_rows, a_rows, b, bias, columns, depth)
        elif rows - row == 2:
            _two_rows(out_rows, a_rows, b, bias, columns, depth)
        else:
            _one_row(out_rows, a_rows, b, bias, columns, depth)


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
    panels_across = -(-columns // _PANEL_COLUMNS)
    for panel in range(start, stop):
        row = panel // panels_across * _PANEL_ROWS
        column = panel % panels_across * _PANEL_COLUMNS
        multiply(
            (at(out, row * columns + column), columns),
            (at(x, row * x_stride), x_stride),
            (at(weight, column * weight_stride), weight_stride),
            at(bias, column if address_of(bias) else 0),
            min(_PANEL_ROWS, rows - row),
            min(_PANEL_COLUMNS, columns - column),
            depth,
        )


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
