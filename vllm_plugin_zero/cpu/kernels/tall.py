"""Linear layers for many rows, as outer products of transposed operands.

A dot product ends by folding a vector's lanes. Here each lane's share of the depth is
summed in a pass of its own, and the passes are added in the order of that fold. So the
results are those of `linear`'s other kernels, bit for bit.

A band is `LANES` rows of an operand as float32, in the shape [pass, step, row].
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import (
    F32,
    I64,
    Pointer,
    address_of,
    at,
    load,
    scratch,
    store,
)
from vllm_plugin_zero.cpu.kernels.vectors import (
    LANES,
    load_vector,
    multiply_add,
    shuffle,
    splat,
    store_vector,
)
from vllm_plugin_zero.cpu.kernels.workspace import workspace

_LEVELS = LANES.bit_length() - 1
# A register tile has half a band of rows, and three bands of columns.
_TILE_ROWS, _TILE_BANDS = LANES // 2, 3
_BLOCK_ROWS, _BLOCK_COLUMNS = 256, _TILE_BANDS * LANES
_TILE_VALUES = _TILE_ROWS * _BLOCK_COLUMNS
_SUM_VALUES = (_LEVELS + 1) * _TILE_VALUES
# With fewer rows or columns, transposing costs more than it saves.
LEAST_SIDE = 64


@intrinsic
def _make_band(typer: Any, band: Any, x: Any, stride: Any, last: Any, depth: Any) -> Any:
    """Row `last` stands in for those after it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        band, source, stride, last, depth = args
        starts = []
        for row in map(I64, range(LANES)):
            row = builder.select(builder.icmp_signed("<", row, last), row, last)
            starts.append(builder.gep(source, [builder.mul(row, stride)]))
        half = LANES // 2
        low = [i // 2 + i % 2 * LANES for i in range(LANES)]
        high = [i + half for i in low]
        with cgutils.for_range_slice(builder, I64(0), depth, I64(LANES)) as (k, _):
            vectors = [
                load_vector(builder, builder.gep(start, [k]), x.dtype, LANES)
                for start in starts
            ]
            for _ in range(_LEVELS):  # log2(lanes) perfect shuffles transpose a square.
                vectors = [
                    shuffle(builder, a, b, lanes)
                    for a, b in zip(vectors[:half], vectors[half:], strict=True)
                    for lanes in (low, high)
                ]
            for lane, vector in enumerate(vectors):
                # A fold by halves meets the lanes in bit-reversed order.
                turn = I64(int(f"{lane:0{_LEVELS}b}"[::-1], 2))
                place = builder.add(builder.mul(turn, depth), k)
                store_vector(builder, vector, builder.gep(band, [place]))

    return types.void(band, x, types.int64, types.int64, types.int64), emit


@intrinsic
def _add_pass(typer: Any, sums: Any, merges: Any, a: Any, b: Any, depth: Any) -> Any:
    """Sum one pass of a tile, add the first `merges` tiles of `sums`, and keep the
    result as the next one."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        sums, merges, a, b, depth = args
        zeros = ir.VectorType(F32, LANES)(None)
        totals = [
            cgutils.alloca_once_value(builder, zeros)
            for _ in range(_TILE_ROWS * _TILE_BANDS)
        ]

        def place(base: Any, index: Any, stride: int, offset: Any) -> Any:
            start = builder.mul(index, I64(stride))
            return builder.gep(base, [builder.add(start, offset)])

        def read(pointer: Any) -> Any:
            return load_vector(builder, pointer, types.float32, LANES)

        with cgutils.for_range_slice(builder, I64(0), depth, I64(LANES)) as (k, _):
            columns = [read(place(b, depth, c * LANES, k)) for c in range(_TILE_BANDS)]
            for r in range(_TILE_ROWS):
                factor = splat(builder, builder.load(place(a, k, 1, I64(r))), LANES)
                for c, column in enumerate(columns):
                    multiply_add(builder, factor, column, totals[r * _TILE_BANDS + c])
        with cgutils.for_range(builder, merges) as level:
            for i, total in enumerate(totals):
                earlier = read(place(sums, level.index, _TILE_VALUES, I64(i * LANES)))
                builder.store(builder.fadd(earlier, builder.load(total)), total)
        for i, total in enumerate(totals):
            pointer = place(sums, merges, _TILE_VALUES, I64(i * LANES))
            store_vector(builder, builder.load(total), pointer)

    return types.void(sums, types.int64, a, b, types.int64), emit


@inlined
def _make_bands(
    bands: Pointer, x: Pointer, stride: int, rows: int, room: int, depth: int
) -> None:
    for row in range(0, room, LANES):
        first = min(row, rows - 1)
        source = at(x, first * stride)
        _make_band(at(bands, row * depth), source, stride, rows - 1 - first, depth)


@inlined
def _tile(sums: Pointer, a: Pointer, b: Pointer, depth: int) -> Pointer:
    """Passes merge as the digits of a binary counter carry."""
    for turn in range(LANES):
        carries = 0
        while turn >> carries & 1:
            carries += 1
        _add_pass(sums, carries, at(a, turn * depth), at(b, turn * depth), depth)
    return at(sums, _LEVELS * _TILE_VALUES)


@kernel
def _blocks(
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
    """An item is one block of the output. `depth` is a multiple of `LANES`."""
    b = workspace((_BLOCK_COLUMNS + _BLOCK_ROWS) * depth, np.float32)
    a, sums = at(b, _BLOCK_COLUMNS * depth), scratch(_SUM_VALUES, np.float32)
    across = -(-columns // _BLOCK_COLUMNS)
    for item in range(start, stop):
        top, left = item // across * _BLOCK_ROWS, item % across * _BLOCK_COLUMNS
        height, width = min(_BLOCK_ROWS, rows - top), min(_BLOCK_COLUMNS, columns - left)
        if item == start or left == 0:
            _make_bands(a, at(x, top * x_stride), x_stride, height, height, depth)
        source = at(weight, left * weight_stride)
        _make_bands(b, source, weight_stride, width, _BLOCK_COLUMNS, depth)
        for row in range(0, height, _TILE_ROWS):
            tile = _tile(sums, at(a, (row & -LANES) * depth + row % LANES), b, depth)
            for r in range(min(_TILE_ROWS, height - row)):
                values = at(tile, r * _BLOCK_COLUMNS)
                into = at(out, (top + row + r) * columns + left)
                if address_of(bias):
                    for c in range(width):
                        values[c] += load(bias, left + c)
                for c in range(width):
                    store(into, c, values[c])


def multiply_tall(
    out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> None:
    (rows, depth), columns = x.shape, len(weight)
    items = -(-rows // _BLOCK_ROWS) * -(-columns // _BLOCK_COLUMNS)
    _blocks[items, min(rows, _BLOCK_ROWS) * _BLOCK_COLUMNS * depth](
        out, x, x.stride(0), weight, weight.stride(0), bias, rows, columns, depth
    )
