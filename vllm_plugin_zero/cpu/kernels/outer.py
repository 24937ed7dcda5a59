"""Products of many rows, as outer products of transposed operands.

A dot product ends by folding a vector's lanes. Here each lane's share of the depth is
summed in a pass of its own, and the passes are added in the order of that fold. So the
results are those of `simd.dot_tile`, bit for bit.

The right operand and the result are panels: float32 matrices with `PANEL` columns.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.matrices import part
from vllm_plugin_zero.cpu.kernels.pointers import F32, I64, Pointer, at, narrow
from vllm_plugin_zero.cpu.kernels.vectors import (
    LANES,
    load_vector,
    multiply_add,
    prefetch,
    shuffle,
    splat,
    store_vector,
)

# The shape of a register tile.
TILE_ROWS, PANEL = LANES // 2, 3 * LANES
# A product needs this many times its result's memory for unfinished sums.
LEVELS = LANES.bit_length() - 1
_UNROLLED = 4
_LINE = 16  # Floats in a line of the cache.
# A fold by halves meets the lanes in bit-reversed order. The passes then merge as the
# digits of a binary counter carry. These are the lane and merges of all but the last.
_PASSES = tuple(
    (int(f"{turn:0{LEVELS}b}"[::-1], 2), (turn ^ turn + 1).bit_length() - 1)
    for turn in range(LANES - 1)
)


@intrinsic
def transpose(typer: Any, out: Any, source: Any, last: Any) -> Any:
    """Widen and transpose a square of `LANES` rows. A matrix is (pointer, row stride).

    The source's row `last` stands in for those after it.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        (target, apart), (start, stride) = (
            cgutils.unpack_tuple(builder, matrix) for matrix in args[:2]
        )
        vectors = []
        for row in map(I64, range(LANES)):
            row = builder.select(builder.icmp_signed("<", row, args[2]), row, args[2])
            pointer = builder.gep(start, [builder.mul(row, stride)])
            vectors.append(load_vector(builder, pointer, source[0].dtype, LANES))
        half = LANES // 2
        low = [i // 2 + i % 2 * LANES for i in range(LANES)]
        for _ in range(LEVELS):  # log2(lanes) perfect shuffles transpose a square.
            vectors = [
                shuffle(builder, a, b, lanes)
                for a, b in zip(vectors[:half], vectors[half:], strict=True)
                for lanes in (low, [i + half for i in low])
            ]
        for row, vector in enumerate(vectors):
            pointer = builder.gep(target, [builder.mul(I64(row), apart)])
            store_vector(builder, vector, pointer)

    return types.void(out, source, types.int64), emit


@inlined
def pack_panel(panel: Pointer, matrix: Any, rows: int, depth: int) -> None:
    """The transpose of up to `PANEL` rows, with the steps of each pass side by side."""
    (values, stride), apart = matrix, depth // LANES * PANEL
    for column in range(0, PANEL, LANES):
        first = min(column, rows - 1)
        for k in range(0, depth, LANES):
            into = at(panel, k * (PANEL // LANES) + column), apart
            transpose(into, (at(values, first * stride + k), stride), rows - 1 - first)


def _outer_tile(resumes: bool, lead: int = 0) -> Any:
    """Build `f(out, a, b, steps, earlier)`, which sets a tile to `a @ b`, or adds to it.

    `out` is (pointer, row stride), `a` also has a step stride, and `b` is a panel.
    `earlier` is (pointer, stride, count), of float32 tiles that are then added in turn.
    With `lead`, `a` is prefetched that many steps ahead.
    """

    @intrinsic
    def tile(typer: Any, out: Any, a: Any, b: Any, steps: Any, earlier: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            result, out_stride = cgutils.unpack_tuple(builder, args[0])
            left, row_stride, step_stride = cgutils.unpack_tuple(builder, args[1])
            sums, apart, merges = cgutils.unpack_tuple(builder, args[4])

            def move(pointer: Any, index: Any, stride: Any) -> Any:
                return builder.gep(pointer, [builder.mul(index, stride)])

            def read(panel: Any, offset: int) -> Any:
                pointer = builder.gep(panel, [I64(offset)])
                return load_vector(builder, pointer, types.float32, LANES)

            zeros = ir.VectorType(F32, LANES)(None)
            totals = {
                i: cgutils.alloca_once_value(
                    builder, read(result, i) if resumes else zeros
                )
                for i in range(0, TILE_ROWS * PANEL, LANES)
            }

            def step(index: Any) -> None:
                factors = move(left, index, step_stride)
                right = move(args[2], index, I64(PANEL))
                columns = {c: read(right, c) for c in range(0, PANEL, LANES)}
                for r in range(TILE_ROWS):
                    factor = builder.load(move(factors, I64(r), row_stride))
                    factor = splat(builder, factor, LANES)
                    for c, column in columns.items():
                        multiply_add(builder, factor, column, totals[r * PANEL + c])

            loop = partial(cgutils.for_range_slice, builder)
            whole = builder.and_(args[3], I64(-_UNROLLED))
            with loop(I64(0), whole, I64(_UNROLLED)) as (first, _):
                for i in range(_UNROLLED):
                    if lead and i * LANES % _LINE == 0:
                        ahead = builder.add(first, I64(i + lead))
                        prefetch(builder, move(left, ahead, step_stride))
                    step(builder.add(first, I64(i)))
            with loop(whole, args[3], I64(1)) as (index, _):
                step(index)
            with cgutils.for_range(builder, merges) as level:
                other = move(sums, level.index, apart)
                for i, total in totals.items():
                    builder.store(
                        builder.fadd(read(other, i), builder.load(total)), total
                    )
            for i, total in totals.items():
                row = move(result, I64(i // PANEL), out_stride)
                values = narrow(builder, builder.load(total), out[0].dtype)
                store_vector(builder, values, builder.gep(row, [I64(i % PANEL)]))

        return types.void(out, a, b, types.int64, earlier), emit

    return tile


_pass_tile, _resumed_tile = _outer_tile(False, lead=32), _outer_tile(True)


@inlined
def _run_pass(out: Any, earlier: Any, a: Any, b: Any, lane: int, rows: int) -> None:
    (values, lane_stride, band_stride, row_stride), (panel, steps) = a, b
    left, right = at(values, lane * lane_stride), at(panel, lane * steps * PANEL)
    for row in range(0, rows, TILE_ROWS):
        place = (row >> LEVELS) * band_stride + (row & LANES - 1) * row_stride
        factors = at(left, place), row_stride, LANES
        sums = at(earlier[0], row * PANEL), earlier[1], earlier[2]
        _pass_tile(part(out, row, 0), factors, right, steps, sums)


@inlined
def multiply_panel(
    out: Any, sums: Pointer, a: Any, panel: Pointer, rows: int, depth: int
) -> None:
    """`out = a @ b.T`, where `pack_panel` made `panel` of `b`. Writes whole tiles.

    `a` is a pointer and three strides: between lanes, between rows that are `LANES`
    apart, and between neighbouring rows. A lane's steps are `LANES` apart.
    """
    b, level = (panel, depth // LANES), (rows + TILE_ROWS - 1 & -TILE_ROWS) * PANEL
    for lane, merges in _PASSES:
        into = at(sums, merges * level), PANEL
        _run_pass(into, (sums, level, merges), a, b, lane, rows)
    _run_pass(out, (sums, level, LEVELS), a, b, LANES - 1, rows)


@inlined
def add_weighted(out: Pointer, a: Any, panel: Pointer, rows: int, steps: int) -> None:
    """`out += a.T @ panel`, summed in the order of `simd.weighted_tile`."""
    for row in range(0, rows, TILE_ROWS):
        factors = at(a[0], row), 1, a[1]
        _resumed_tile((at(out, row * PANEL), PANEL), factors, panel, steps, (out, 0, 0))
