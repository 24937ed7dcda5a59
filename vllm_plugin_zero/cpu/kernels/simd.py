"""The vector loops that LLVM does not find by itself.

Each sum is taken in one fixed order whatever the tile's shape, so a row's result
does not depend on the rows beside it, and a burst equals a stock step bit for bit.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import F32, I32, I64, widen

LANES = 8


def _load_vector(builder: Any, pointer: Any, stored: Any, lanes: int) -> Any:
    vector = ir.VectorType(pointer.type.pointee, lanes)
    raw = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1)
    return widen(builder, raw, stored)


def _multiply_add(builder: Any, a: Any, b: Any, total: Any) -> None:
    """Emit `*total += a * b`, fused where the processor can."""
    kind = a.type
    suffix = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"
    fused = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(kind, [kind] * 3), f"llvm.fmuladd.{suffix}"
    )
    builder.store(builder.call(fused, [a, b, builder.load(total)]), total)


def _shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(vector, vector, mask)


def _sum_lanes(builder: Any, vector: Any) -> Any:
    while (half := vector.type.count // 2) > 0:
        low = _shuffle(builder, vector, range(half))
        vector = builder.fadd(low, _shuffle(builder, vector, range(half, 2 * half)))
    return builder.extract_element(vector, I32(0))


def _prefetch(builder: Any, pointer: Any) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    kind = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [address, I32(0), I32(3), I32(1)])


@intrinsic(prefer_literal=True)
def dot_tile(
    typer: Any,
    a: Any,
    a_stride: Any,
    b: Any,
    b_stride: Any,
    depth: Any,
    rows: Any,
    columns: Any,
) -> Any:
    """The dot products of `rows` rows of `a` with `columns` rows of `b`.

    Both counts are constants, so the sums stay in registers. Returns a row-major
    tuple. `b` is the operand that streams from memory.
    """
    height, width = rows.literal_value, columns.literal_value
    result = types.UniTuple(types.float32, height * width)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        a_base, a_step, b_base, b_step, length = args[:5]

        def row(base: Any, step: Any, index: int, k: Any) -> Any:
            return builder.gep(base, [builder.add(builder.mul(step, I64(index)), k)])

        def accumulate(sums: list[Any], k: Any, read: Any) -> None:
            right = [read(row(b_base, b_step, c, k), b.dtype) for c in range(width)]
            for r in range(height):
                left = read(row(a_base, a_step, r, k), a.dtype)
                for c in range(width):
                    _multiply_add(builder, left, right[c], sums[r * width + c])

        zeros = ir.Constant(ir.VectorType(F32, LANES), None)
        vectors = [cgutils.alloca_once_value(builder, zeros) for _ in result]
        whole = builder.and_(length, I64(-LANES))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(LANES)) as (k, _):
            # Walk the next tile of `b` front to back while this one is multiplied.
            _prefetch(builder, row(b_base, b_step, width, builder.mul(k, I64(width))))
            accumulate(vectors, k, lambda p, t: _load_vector(builder, p, t, LANES))

        scalars = [
            cgutils.alloca_once_value(builder, _sum_lanes(builder, builder.load(v)))
            for v in vectors
        ]
        with cgutils.for_range_slice(builder, whole, length, I64(1)) as (k, _):
            accumulate(scalars, k, lambda p, t: widen(builder, builder.load(p), t))
        return context.make_tuple(builder, result, [builder.load(s) for s in scalars])

    size = types.int64
    return result(a, size, b, size, size, rows, columns), emit


@intrinsic(prefer_literal=True)
def add_weighted_rows(
    typer: Any, total: Any, weights: Any, rows: Any, stride: Any, count: Any, lanes: Any
) -> Any:
    """`total[:lanes] += weights[:count] @ rows[:count, :lanes]`; `lanes` is constant."""
    width = lanes.literal_value

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, factors, base, step, length = args[:5]
        running = cgutils.alloca_once_value(
            builder, _load_vector(builder, out, types.float32, width)
        )
        with cgutils.for_range(builder, length) as loop:
            factor = _load_vector(
                builder, builder.gep(factors, [loop.index]), types.float32, 1
            )
            start = builder.gep(base, [builder.mul(loop.index, step)])
            values = _load_vector(builder, start, rows.dtype, width)
            spread = _shuffle(builder, factor, [0] * width)
            _multiply_add(builder, spread, values, running)
        destination = builder.bitcast(out, running.type)
        builder.store(builder.load(running), destination, align=1)

    return types.void(total, weights, rows, types.int64, types.int64, lanes), emit


@inlined
def exp(x: np.float32) -> np.float32:
    """e**x in a form that vectorises: 0 below -87, and capped at e**88."""
    f32 = np.float32
    clamped = min(max(x, f32(-87.0)), f32(88.0))
    twos = np.floor(clamped * f32(1.4426950408889634) + f32(0.5))
    # ln 2 in two parts, the first short enough for an exact product.
    rest = clamped - twos * f32(0.693359375) + twos * f32(2.1219444005469057e-4)
    series = f32(1 / 720) + rest * f32(1 / 5040)
    series = f32(1 / 24) + rest * (f32(1 / 120) + rest * series)
    series = f32(1 / 2) + rest * (f32(1 / 6) + rest * series)
    series = f32(1.0) + rest * (f32(1.0) + rest * series)
    scale = np.int32((np.int32(twos) + 127) << 23).view(np.float32)
    return f32(0.0) if x < f32(-87.0) else series * scale
