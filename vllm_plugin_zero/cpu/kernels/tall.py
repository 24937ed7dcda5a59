"""Linear layers for many rows. Their results equal those of `linear`'s other kernels."""

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.outer import (
    LEVELS,
    PANEL,
    TILE_ROWS,
    multiply_panel,
    pack_panel,
    transpose,
)
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    typed_like,
)
from vllm_plugin_zero.cpu.kernels.results import new_result
from vllm_plugin_zero.cpu.kernels.simd import store_floats
from vllm_plugin_zero.cpu.kernels.vectors import LANES
from vllm_plugin_zero.cpu.kernels.workspace import workspace

# With fewer rows or columns, transposing costs more than it saves.
LEAST_SIDE = 64
# Rows for which one pass over a panel of weights stays in the nearest caches.
_BLOCK_ROWS = 128 if LANES == 16 else 512
# The input is transposed in chunks of about this size, to stay in the last cache.
_CHUNK_VALUES, _LEAST_CHUNK_ROWS = 1 << 21, 256
# Keeps the lanes of the transposed input in different sets of the cache.
_PADDING = 16


@kernel
def _transpose_rows(
    start: int,
    stop: int,
    out: Pointer,
    lane_stride: int,
    x: Pointer,
    x_stride: int,
    rows: int,
    depth: int,
) -> None:
    """An item is a band of `LANES` rows. `out` is [lane, band, step, row]."""
    for band in range(start, stop):
        source, last = at(x, band * LANES * x_stride), rows - 1 - band * LANES
        for k in range(0, depth, LANES):
            into = at(out, band * depth + k), lane_stride
            transpose(into, (at(source, k), x_stride), last)


@kernel
def _multiply_panels(
    start: int,
    stop: int,
    out: Pointer,
    x: Pointer,
    lane_stride: int,
    weight: Pointer,
    weight_stride: int,
    bias: Pointer,
    rows: int,
    columns: int,
    depth: int,
) -> None:
    """An item is `PANEL` columns of the output. `depth` is a multiple of `LANES`."""
    block = workspace(PANEL * (depth + (1 + LEVELS) * _BLOCK_ROWS), np.float32)
    sums = at(block, PANEL * _BLOCK_ROWS)
    panel = typed_like(at(sums, PANEL * LEVELS * _BLOCK_ROWS), x)
    for left in range(start * PANEL, stop * PANEL, PANEL):
        width = min(PANEL, columns - left)
        pack_panel(panel, (at(weight, left * weight_stride), weight_stride), width, depth)
        for top in range(0, rows, _BLOCK_ROWS):
            height = min(_BLOCK_ROWS, rows - top)
            bands = at(x, top // LANES * depth), lane_stride
            into = at(out, top * columns + left), columns
            if width == PANEL and height % TILE_ROWS == 0 and not address_of(bias):
                multiply_panel(into, sums, bands, panel, height, depth)
                continue
            multiply_panel((block, PANEL), sums, bands, panel, height, depth)
            for r in range(height):
                values = at(block, r * PANEL)
                if address_of(bias):
                    for c in range(width):
                        values[c] += load(bias, left + c)
                store_floats(at(into[0], r * columns), values, width)


def multiply_tall(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> None:
    """If `x` and `weight` are int32, they hold pairs of bfloat16."""
    (rows, depth), columns = x.shape, len(weight)
    chunks = max(rows // max(_CHUNK_VALUES // depth, _LEAST_CHUNK_ROWS), 1)
    height = -(-rows // (chunks * LANES)) * LANES
    apart = height // LANES * depth + _PADDING
    bands = new_result(
        (LANES, apart), torch.float32 if x.is_floating_point() else x.dtype
    )
    for top in range(0, rows, height):
        count = min(height, rows - top)
        source, into = (x, out) if chunks == 1 else (x[top:], out.view(rows, -1)[top:])
        _transpose_rows[-(-count // LANES), 8 * LANES * depth](
            bands, apart, source, x.stride(0), count, depth
        )
        _multiply_panels[-(-columns // PANEL), count * PANEL * depth](
            into, bands, apart, weight, weight.stride(0), bias, count, columns, depth
        )
