"""The vector loops that LLVM does not find by itself.

Each sum is taken in one fixed order whatever the tile's shape, so a row's result
does not depend on the rows beside it, and a burst equals a stock step bit for bit.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import (
    BFLOAT16,
    F32,
    I32,
    I64,
    Pointer,
    at,
    load,
    narrow,
    store,
)
from vllm_plugin_zero.cpu.kernels.vectors import (
    HAS_BFLOAT16_PAIRS,
    LANES,
    exponential,
    load_as,
    load_vector,
    multiply_add,
    prefetch,
    shuffle,
    splat,
    store_vector,
)


def _fold(builder: Any, vectors: list[Any], combine: Callable[..., Any]) -> list[Any]:
    """Reduce each vector to a scalar by halves. Two share each instruction."""
    # Each packed vector comes with the first lane of every result that it holds.
    packed, half = [(vector, [0]) for vector in vectors], LANES // 2
    while half:
        low = [(i & ~half) + (LANES if i & half else 0) for i in range(LANES)]
        high, merged = [i + half for i in low], []
        for first in range(0, len(packed), 2):
            pair = packed[first : first + 2]
            (a, lanes), (b, more) = pair[0], pair[-1]
            halves = shuffle(builder, a, b, low), shuffle(builder, a, b, high)
            lanes = lanes + [lane + half for lane in more if len(pair) == 2]
            merged.append((combine(*halves), lanes))
        packed, half = merged, half // 2
    return [builder.extract_element(v, I32(i)) for v, lanes in packed for i in lanes]


def _row(builder: Any, matrix: Any, index: int, offset: Any) -> Any:
    base, stride = matrix
    return builder.gep(base, [builder.add(builder.mul(stride, I64(index)), offset)])


def dot_tile(height: int, width: int, reach: int, lead: int = 0) -> Any:
    """Build `f(out, a, b, ahead, depth)`, which sets `out = a @ b.T` on a small tile.

    Each matrix is (pointer, row stride), `out` is float32 and `depth` a multiple of
    `LANES`. For each vector of depth it prefetches one row of `ahead`, which is at
    most `reach * width` vectors long, and each row of `b` `lead` values further on.
    """

    @intrinsic
    def tile(typer: Any, out: Any, a: Any, b: Any, ahead: Any, depth: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            result, left, right, (far, pace) = (
                cgutils.unpack_tuple(builder, matrix) for matrix in args[:4]
            )
            zeros = ir.VectorType(F32, LANES)(None)
            sums = {
                (r, c): cgutils.alloca_once_value(builder, zeros)
                for r in range(height)
                for c in range(width)
            }

            line = 512 // b[0].dtype.bitwidth
            coming = cgutils.alloca_once_value(builder, far)

            def step(k: Any, vectors: int, paced: bool) -> None:
                """Add the products of 1 vector of depth, or of 2 as bfloat16 pairs."""
                if paced:
                    now, advance = builder.load(coming), builder.mul(pace, I64(vectors))
                    for i in range(0, reach * width * LANES * vectors, line):
                        prefetch(builder, builder.gep(now, [I64(i)]))
                    builder.store(builder.gep(now, [advance]), coming)
                for c in range(width if lead else 0):
                    prefetch(builder, _row(builder, right, c, builder.add(k, I64(lead))))

                @cache
                def read(of_b: bool, index: int) -> Any:
                    pointer = _row(builder, right if of_b else left, index, k)
                    if vectors == 2:
                        return load_as(builder, pointer, ir.VectorType(I32, LANES))
                    return load_vector(
                        builder, pointer, (b if of_b else a)[0].dtype, LANES
                    )

                # The shorter side stays in registers while the longer passes by.
                for r, c in sorted(sums, key=lambda pair: pair[width > height]):
                    multiply_add(builder, read(False, r), read(True, c), sums[r, c])

            loop = partial(cgutils.for_range_slice, builder)

            def all_steps(paced: bool) -> None:
                paired = I64(0)
                if HAS_BFLOAT16_PAIRS and a[0].dtype == b[0].dtype == BFLOAT16:
                    paired = builder.and_(args[4], I64(-2 * LANES))
                    with loop(I64(0), paired, I64(2 * LANES)) as (k, _):
                        step(k, 2, paced)
                with loop(paired, args[4], I64(LANES)) as (k, _):
                    step(k, 1, paced)

            if reach == 1:
                # With many rows, a tile's share of `ahead` is a few cache lines. Asking
                # for them at the start leaves the loop to its arithmetic.
                slow = builder.icmp_signed("<=", pace, I64(line // 8))
                with builder.if_else(slow) as (at_once, evenly):
                    with at_once:
                        share = builder.mul(builder.udiv(args[4], I64(LANES)), pace)
                        with loop(I64(0), share, I64(line)) as (i, _):
                            prefetch(builder, builder.gep(far, [i]))
                        all_steps(False)
                    with evenly:
                        all_steps(True)
            else:
                all_steps(reach > 0)
            totals = _fold(builder, [*map(builder.load, sums.values())], builder.fadd)
            for r in range(height):
                row = ir.VectorType(F32, width)(None)
                for c in range(width):
                    row = builder.insert_element(row, totals[r * width + c], I32(c))
                store_vector(builder, row, _row(builder, result, r, I64(0)))

        return types.void(out, a, b, ahead, types.int64), emit

    return tile


def weighted_tile(height: int, vectors: int) -> Any:
    """Build `f(out, weights, rows, count)`, which adds `weights @ rows` to a tile.

    The tile has `height` rows of `vectors * LANES` floats; `rows` has `count` rows.
    """

    @intrinsic
    def tile(typer: Any, out: Any, weights: Any, rows: Any, count: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            result, left, right = (cgutils.unpack_tuple(builder, m) for m in args[:3])
            places = {
                (r, c): _row(builder, result, r, I64(c * LANES))
                for r in range(height)
                for c in range(vectors)
            }
            sums = {
                key: cgutils.alloca_once_value(
                    builder, load_vector(builder, place, types.float32, LANES)
                )
                for key, place in places.items()
            }
            with cgutils.for_range(builder, args[3]) as loop:
                start = builder.gep(right[0], [builder.mul(loop.index, right[1])])

                @cache
                def read(of_rows: bool, index: int) -> Any:
                    if of_rows:
                        pointer = builder.gep(start, [I64(index * LANES)])
                        return load_vector(builder, pointer, rows[0].dtype, LANES)
                    weight = builder.load(_row(builder, left, index, loop.index))
                    return splat(builder, weight, LANES)

                for r, c in sorted(sums, key=lambda pair: pair[vectors > height]):
                    multiply_add(builder, read(False, r), read(True, c), sums[r, c])
            for key, place in places.items():
                store_vector(builder, builder.load(sums[key]), place)

        return types.void(out, weights, rows, types.int64), emit

    return tile


def _reduction(start: float, combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Build `f(values, count)` for a multiple of `LANES` values."""

    @intrinsic
    def reduce(typer: Any, values: Any, count: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            initial = ir.VectorType(F32, LANES)([start] * LANES)
            running = cgutils.alloca_once_value(builder, initial)
            with cgutils.for_range_slice(builder, I64(0), args[1], I64(LANES)) as (i, _):
                pointer = builder.gep(args[0], [i])
                new = load_vector(builder, pointer, values.dtype, LANES)
                builder.store(combine(builder, builder.load(running), new), running)
            return _fold(builder, [builder.load(running)], partial(combine, builder))[0]

        return types.float32(values, types.int64), emit

    return reduce


_sum = _reduction(0.0, lambda builder, a, b: builder.fadd(a, b))
_max = _reduction(
    -np.inf, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", b, a), b, a)
)


@inlined
def add_up(values: Pointer, count: int) -> np.float32:
    total = _sum(values, count & -LANES)
    for i in range(count & -LANES, count):
        total += load(values, i)
    return total


@inlined
def largest(values: Pointer, count: int) -> np.float32:
    """Ignores NaN, and is -inf if there is nothing else."""
    peak = _max(values, count & -LANES)
    for i in range(count & -LANES, count):
        if load(values, i) > peak:
            peak = load(values, i)
    return peak


@intrinsic
def exp(typer: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return exponential(builder, args[0])

    return types.float32(types.float32), emit


@intrinsic
def _store_vector(typer: Any, out: Any, values: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vector = load_vector(builder, args[1], values.dtype, LANES)
        store_vector(builder, narrow(builder, vector, out.dtype), args[0])

    return types.void(out, values), emit


@inlined
def store_floats(out: Pointer, values: Pointer, count: int) -> None:
    """Convert a row so short that LLVM's own loop would leave most of it to scalars."""
    for i in range(0, count & -LANES, LANES):
        _store_vector(at(out, i), at(values, i))
    for i in range(count & -LANES, count):
        store(out, i, load(values, i))
