"""Turns weights and activations into integers, a block at a time."""

import math
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch.nn.functional import normalize

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import as_rows, kernel
from vllm_plugin_zero.cpu.kernels.pointers import (
    F32,
    I32,
    I64,
    Pointer,
    address_of,
    at,
    load,
    scratch,
)
from vllm_plugin_zero.cpu.kernels.quantized.layout import (
    BLOCK,
    CORRECTION_WORD,
    RECORD_WORDS,
    SCALE_WORD,
    Packed,
    pack,
    pad_to,
)
from vllm_plugin_zero.cpu.kernels.simd import add_up, store_floats
from vllm_plugin_zero.cpu.kernels.vectors import (
    call,
    load_vector,
    shuffle,
    splat,
    store_vector,
)
from vllm_plugin_zero.cpu.kernels.workspace import workspace

_FLOATS, _WORDS = ir.VectorType(F32, BLOCK), ir.VectorType(I32, BLOCK)
# Each block tries this many scales. They put its largest weight between these
# multiples of the lowest code: with 4 bits, it often pays to clip that weight.
_TRIES, _REACH = 12, {4: (0.85, 1.15), 8: (0.92, 1.01)}
# An input's size is measured in parts of so many outputs. Each counts as at least this
# share of the whole, or one that ignores the input would blow up the others' weights.
_PART_ROWS, _LEAST_SHARE = 64, 1 / 8


def _rotated(builder: Any, values: Any) -> Any:
    for half in (1, 2, 4, 8, 16):
        partners = shuffle(builder, values, values, [i ^ half for i in range(BLOCK)])
        signs = _FLOATS([-1.0 if i & half else 1.0 for i in range(BLOCK)])
        values = call(builder, f"fmuladd.v{BLOCK}f32", _FLOATS, values, signs, partners)
    return builder.fmul(values, _FLOATS(BLOCK**-0.5))


def _nearest(builder: Any, values: Any) -> Any:
    return call(builder, f"rint.v{BLOCK}f32", _FLOATS, values)


@intrinsic
def rotate(typer: Any, out: Any, block: Any) -> Any:
    """Write a block's Hadamard transform to `out`, as float32.

    It is its own inverse and keeps dot products. It spreads an outlier over the block,
    where it would otherwise leave few codes for the other values.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = load_vector(builder, args[1], block.dtype, BLOCK)
        store_vector(builder, _rotated(builder, values), args[0])

    return types.void(out, block), emit


@intrinsic
def _write_record(typer: Any, record: Any, block: Any, zero: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = load_vector(builder, args[1], block.dtype, BLOCK)
        # Compared as integers, so that a NaN is the largest and reaches the result.
        sizes = builder.and_(builder.bitcast(values, _WORDS), _WORDS(0x7FFFFFFF))
        peak = call(builder, f"vector.reduce.umax.v{BLOCK}i32", I32, sizes)
        scale = builder.fmul(builder.bitcast(peak, F32), F32(1 / 127))
        usable = builder.fcmp_ordered(">", scale, F32(1e-30))
        inverse = builder.select(usable, builder.fdiv(F32(1), scale), F32(0))
        scaled = builder.fmul(values, splat(builder, inverse, BLOCK))
        codes = builder.fptosi(_nearest(builder, scaled), _WORDS)
        total = call(builder, f"vector.reduce.add.v{BLOCK}i32", I32, codes)
        for word, value in (
            (0, builder.trunc(codes, ir.VectorType(ir.IntType(8), BLOCK))),
            (SCALE_WORD, scale),
            (CORRECTION_WORD, builder.mul(total, builder.neg(args[2]))),
        ):
            store_vector(builder, value, builder.gep(args[0], [I64(word)]))

    return types.void(record, block, types.int32), emit


@kernel
def _round_rows(
    start: int,
    stop: int,
    records: Pointer,
    x: Pointer,
    stride: int,
    blocks: int,
    zero: int,
    input_scales: Pointer,
) -> None:
    # Three short loops overlap more blocks than one long one.
    values = workspace(blocks * BLOCK, np.float32)
    for row in range(start, stop):
        source, into = at(x, row * stride), at(records, row * blocks * RECORD_WORDS)
        if address_of(input_scales):
            for i in range(blocks * BLOCK):
                values[i] = load(source, i) * input_scales[i]
            for i in range(0, blocks * BLOCK, BLOCK):
                rotate(at(values, i), at(values, i))
        else:
            store_floats(values, source, blocks * BLOCK)
        for block in range(blocks):
            _write_record(at(into, block * RECORD_WORDS), at(values, block * BLOCK), zero)


def round_activations(x: torch.Tensor, weight: Packed) -> torch.Tensor:
    """`x` as [rows, blocks] records of 8-bit values, for a product with `weight`.

    A record's correction is what the weights' zero adds to its dot products, negated.
    If each group has its own zero, it is that for a zero of 1.
    """
    if x.shape[-1] != weight.depth:
        raise ValueError(f"cannot multiply {tuple(x.shape)} by {weight.depth} inputs")
    x = pad_to(as_rows(x), BLOCK)
    records = torch.empty(len(x), weight.blocks, RECORD_WORDS, dtype=torch.int32)
    zero = 1 << weight.bits - 1 if weight.zeros is None else 1
    _round_rows[len(x), 32 * weight.depth](
        records, x, x.stride(0), weight.blocks, zero, weight.input_scales
    )
    return records


@intrinsic
def _round_block(
    typer: Any, codes: Any, squares: Any, block: Any, scale: Any, zero: Any
) -> Any:
    """Write the block's codes for this scale, and the square of each one's error."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = load_vector(builder, args[2], types.float32, BLOCK)
        step, middle = (splat(builder, value, BLOCK) for value in args[3:])
        inverse = splat(builder, builder.fdiv(F32(1), args[3]), BLOCK)
        levels = _nearest(builder, builder.fmul(values, inverse))
        for side, end in (
            ("<", builder.fneg(middle)),
            (">", builder.fsub(middle, _FLOATS(1.0))),
        ):
            levels = builder.select(
                builder.fcmp_unordered(side, levels, end), end, levels
            )
        errors = builder.fsub(values, builder.fmul(levels, step))
        store_vector(builder, builder.fmul(errors, errors), args[1])
        words = builder.fptosi(builder.fadd(levels, middle), _WORDS)
        store_vector(
            builder, builder.trunc(words, ir.VectorType(ir.IntType(8), BLOCK)), args[0]
        )

    return types.void(codes, squares, block, types.float32, types.float32), emit


@inlined
def _peak(values: Pointer, count: int) -> np.float32:
    """The value of the largest size, with its sign."""
    low = high = values[0]
    for i in range(1, count):
        low, high = min(low, values[i]), max(high, values[i])
    return high if high > -low else low


@kernel
def _round_weights(
    start: int,
    stop: int,
    codes: Pointer,
    scales: Pointer,
    column_scales: Pointer,
    weight: Pointer,
    input_scales: Pointer,
    blocks: int,
    zero: int,
    least_reach: float,
    most_reach: float,
) -> None:
    values, squares = (
        workspace(blocks * (BLOCK + 1), np.float32),
        scratch(BLOCK, np.float32),
    )
    peaks = at(values, blocks * BLOCK)
    for column in range(start, stop):
        first = column * blocks
        for i in range(blocks * BLOCK):
            values[i] = load(weight, first * BLOCK + i) / input_scales[i]
        for block in range(blocks):
            rotate(at(values, block * BLOCK), at(values, block * BLOCK))
            peaks[block] = _peak(at(values, block * BLOCK), BLOCK)
        unit = np.float32(
            max(abs(_peak(peaks, blocks)) / (zero * least_reach * 127), 1e-30)
        )
        column_scales[column] = unit
        for block in range(blocks):
            target, source = at(codes, (first + block) * BLOCK), at(values, block * BLOCK)
            # There is one more code below zero than above it, so the peak goes there.
            sign, least, best = -1 if peaks[block] > 0 else 1, np.inf, 1
            for attempt in range(_TRIES):
                reach = least_reach + (most_reach - least_reach) * attempt / (_TRIES - 1)
                size = math.ceil(abs(peaks[block]) / (zero * reach * unit))
                scale = sign * min(max(size, 1), 127)
                _round_block(target, squares, source, scale * unit, zero)
                error = add_up(squares, BLOCK)
                if error < least:
                    least, best = error, scale
            _round_block(target, squares, source, best * unit, zero)
            scales[first + block] = best


def input_sizes(weight: torch.Tensor) -> torch.Tensor:
    """How large each input's weights are, with every output counting alike.

    Inputs with small weights tend to carry large activations. Once all are scaled to
    one size, an input's rounding error is in proportion to its own weights.
    """
    rows = weight.flatten(end_dim=-2)
    parts = rows.tensor_split(max(len(rows) // _PART_ROWS, 1))
    squares = torch.stack([normalize(part.float()).square_().mean(0) for part in parts])
    # The harmonic mean follows the part with the smallest weights. In a fused layer, the
    # values may all but ignore an input that is huge, while queries and keys use it.
    squares = squares.maximum(squares.mean(0) * _LEAST_SHARE**2)
    return (squares.reciprocal_().mean(0) / rows.shape[1]).rsqrt().clamp(min=1e-4)


def quantize(
    weight: torch.Tensor, bits: int, sizes: torch.Tensor | None = None
) -> Packed:
    """[..., columns, depth], at a quarter of a bit more than `bits` for each weight.

    A part of a matrix takes the whole one's `input_sizes`.
    """
    *shape, depth = weight.shape
    weight = pad_to(weight, BLOCK).contiguous()
    blocks = weight.shape[-1] // BLOCK
    codes = torch.empty(weight.shape, dtype=torch.uint8)
    scales = torch.empty(*shape, blocks, dtype=torch.int8)
    column_scales = torch.empty(*shape, 1, dtype=torch.float32)
    sizes, zero = input_sizes(weight) if sizes is None else sizes, 1 << bits - 1
    _round_weights[math.prod(shape), 8 * _TRIES * depth](
        codes, scales, column_scales, weight, sizes, blocks, zero, *_REACH[bits]
    )
    packed = pack(codes, bits, scales, column_scales=column_scales)
    return packed._replace(depth=depth, input_scales=sizes)
