"""Products of many rows, as outer products of transposed operands.

A dot product ends by folding a vector's lanes. Here each lane's share of the depth is
summed in a pass of its own, and the passes are added in the order of that fold. So the
results are those of `simd.dot_tile`, bit for bit.

The right operand and the result are panels: matrices with `PANEL` columns. The operands
are floats, or both pairs of bfloat16, and the depth then counts pairs.
"""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.matrices import part
from vllm_plugin_zero.cpu.kernels.pointers import F32, I32, I64, PAIR, Pointer, at, narrow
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
_UNROLLED, _LEAD = 4, 32  # Steps: in one turn of the loop, and prefetched ahead.
_LINE = 16  # Floats in a line of the cache.
# A fold by halves meets the lanes in bit-reversed order. The passes then merge as the
# digits of a binary counter carry. These are the lane and merges of all but the last.
_PASSES = tuple(
    (int(f"{turn:0{LEVELS}b}"[::-1], 2), (turn ^ turn + 1).bit_length() - 1)
    for turn in range(LANES - 1)
)


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    """Two interleavings transpose each 4 x 4 square, and then those change places."""
    low = [i & -4 | (i & 3) // 2 + i % 2 * LANES for i in range(LANES)]
    for _ in range(2):
        rows = [
            shuffle(builder, rows[i], rows[i + 2], [lane + high for lane in low])
            for i in range(LANES)
            for high in (0, 2)
            if not i & 2
        ]
    for side in (4, 8)[: LEVELS - 2]:
        low = [i & ~side | LANES * bool(i & side) for i in range(LANES)]
        rows = [
            shuffle(
                builder, rows[i & ~side], rows[i | side], [j + (i & side) for j in low]
            )
            for i in range(LANES)
        ]
    return rows


@intrinsic
def transpose(typer: Any, out: Any, source: Any, last: Any) -> Any:
    """Widen and transpose a square of `LANES` rows. A matrix is (pointer, row stride).

    The source's row `last` stands in for those after it. Pairs stay pairs, or become
    two rows of floats.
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
        vectors = _transposed(builder, vectors)
        if source[0].dtype == PAIR != out[0].dtype:
            words = ir.VectorType(I32, LANES)
            vectors = [
                half
                for v in vectors
                for half in (builder.shl(v, words(16)), builder.and_(v, words(-1 << 16)))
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


@intrinsic
def _pass_tile(typer: Any, out: Any, a: Any, b: Any, steps: Any, earlier: Any) -> Any:
    """Set a tile to `a @ b`, and add the `earlier` tiles in turn.

    `out` is (pointer, row stride), the steps of `a` are `LANES` apart, and `b` is a
    panel. `earlier` is (pointer, stride, count).
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        result, out_stride = cgutils.unpack_tuple(builder, args[0])
        sums, apart, merges = cgutils.unpack_tuple(builder, args[4])

        def move(pointer: Any, index: Any, stride: Any) -> Any:
            return builder.gep(pointer, [builder.mul(index, stride)])

        def read(panel: Any, offset: int, stored: Any = types.float32) -> Any:
            return load_vector(builder, builder.gep(panel, [I64(offset)]), stored, LANES)

        zeros = ir.VectorType(F32, LANES)(None)
        totals = {
            i: cgutils.alloca_once_value(builder, zeros)
            for i in range(0, TILE_ROWS * PANEL, LANES)
        }

        def step(index: Any) -> None:
            factors = move(args[1], index, I64(LANES))
            right = move(args[2], index, I64(PANEL))
            columns = {c: read(right, c, b.dtype) for c in range(0, PANEL, LANES)}
            for r in range(TILE_ROWS):
                factor = builder.load(builder.gep(factors, [I64(r)]))
                factor = splat(builder, factor, LANES)
                for c, column in columns.items():
                    multiply_add(builder, factor, column, totals[r * PANEL + c])

        loop = partial(cgutils.for_range_slice, builder)
        whole = builder.and_(args[3], I64(-_UNROLLED))
        with loop(I64(0), whole, I64(_UNROLLED)) as (first, _):
            for i in range(_UNROLLED):
                if i * LANES % _LINE == 0:
                    ahead = builder.add(first, I64(i + _LEAD))
                    prefetch(builder, move(args[1], ahead, I64(LANES)))
                step(builder.add(first, I64(i)))
        with loop(whole, args[3], I64(1)) as (index, _):
            step(index)
        with cgutils.for_range(builder, merges) as level:
            other = move(sums, level.index, apart)
            for i, total in totals.items():
                builder.store(builder.fadd(read(other, i), builder.load(total)), total)
        for i, total in totals.items():
            row = move(result, I64(i // PANEL), out_stride)
            values = narrow(builder, builder.load(total), out[0].dtype)
            store_vector(builder, values, builder.gep(row, [I64(i % PANEL)]))

    return types.void(out, a, b, types.int64, earlier), emit


@inlined
def _run_pass(out: Any, earlier: Any, a: Any, b: Any, lane: int, rows: int) -> None:
    (values, lane_stride), (panel, steps) = a, b
    left, right = at(values, lane * lane_stride), at(panel, lane * steps * PANEL)
    for row in range(0, rows, TILE_ROWS):
        factors = at(left, (row & -LANES) * steps + (row & LANES - 1))
        sums = at(earlier[0], row * PANEL), earlier[1], earlier[2]
        _pass_tile(part(out, row, 0), factors, right, steps, sums)


@inlined
def multiply_panel(
    out: Any, sums: Pointer, a: Any, panel: Pointer, rows: int, depth: int
) -> None:
    """`out = a @ b.T`, where `pack_panel` made `panel` of `b`. Writes whole tiles.

    `a` is (pointer, stride between lanes). A lane is [band of `LANES` rows, step, row].
    """
    b, level = (panel, depth // LANES), (rows + TILE_ROWS - 1 & -TILE_ROWS) * PANEL
    for lane, merges in _PASSES:
        into = at(sums, merges * level), PANEL
        _run_pass(into, (sums, level, merges), a, b, lane, rows)
    _run_pass(out, (sums, level, LEVELS), a, b, LANES - 1, rows)
