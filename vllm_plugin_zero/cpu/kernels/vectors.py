"""What this processor can do, and the LLVM instructions that the vector loops share."""

import math
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils, codegen, config

from vllm_plugin_zero.cpu.kernels.pointers import I32, PAIR, shaped_like, widen

FEATURES = {
    feature[1:]
    for feature in (config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
    if feature.startswith("+")
}
# NEON has 32 registers of 4 floats, which LLVM pairs into as many of 8 as AVX2 has.
LANES = 16 if "avx512f" in FEATURES else 8
# Whether one instruction multiplies and adds two bfloat16 pairs in each lane.
HAS_BFLOAT16_PAIRS = LANES == 16 and "avx512bf16" in FEATURES
binding.initialize_native_asmparser()


def call(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, args)


def load_as(builder: Any, pointer: Any, kind: ir.Type) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def load_vector(builder: Any, pointer: Any, stored: Any, lanes: int) -> Any:
    """As float32, unless they are pairs."""
    raw = load_as(builder, pointer, ir.VectorType(pointer.type.pointee, lanes))
    return raw if stored == PAIR else widen(builder, raw, stored)


def store_vector(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def multiply_add(builder: Any, a: Any, b: Any, total: Any) -> None:
    """Emit `*total += a * b`, fused where the processor can. Integers are pairs."""
    name, sums = f"fmuladd.v{a.type.count}f32", builder.load(total)
    if a.type.element == I32:
        builder.store(_add_pairs(builder, sums, a, b), total)
    else:
        builder.store(call(builder, name, a.type, a, b, sums), total)


def _add_pairs(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """In assembly, because llvmlite has no bfloat type for LLVM's intrinsic."""
    kind = ir.FunctionType(sums.type, [sums.type, a.type, b.type])
    return builder.asm(kind, "vdpbf16ps $3, $2, $0", "=v,0,v,v", [sums, a, b], False)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle(builder, one, one, [0] * lanes)


def prefetch(builder: Any, pointer: Any) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))


def exponential(builder: Any, x: Any) -> Any:
    """Emit e**x for a float32 scalar or vector: 0 below -87, and capped at e**88."""
    kind, words = x.type, shaped_like(x, I32)
    name = f"v{kind.count}f32" if isinstance(kind, ir.VectorType) else "f32"

    def fused(a: Any, b: Any, c: Any) -> Any:
        return call(builder, f"fmuladd.{name}", kind, a, b, c)

    tiny = builder.fcmp_ordered("<", x, kind(-87.0))
    x = builder.select(tiny, kind(-87.0), x)
    x = builder.select(builder.fcmp_ordered(">", x, kind(88.0)), kind(88.0), x)
    # Adding this rounds to an integer, and leaves a float's exponent in the low bits.
    rounder = kind(1.5 * 2**23 + 127)
    rounded = fused(x, kind(1 / math.log(2)), rounder)
    twos = builder.fsub(rounded, rounder)
    # ln 2 in two parts, the first short enough for an exact product.
    rest = fused(twos, kind(2.1219444005469057e-4), fused(twos, kind(-0.693359375), x))
    series = kind(1 / math.factorial(7))
    for power in reversed(range(7)):
        series = fused(series, rest, kind(1 / math.factorial(power)))
    scale = builder.bitcast(builder.shl(builder.bitcast(rounded, words), words(23)), kind)
    return builder.select(tiny, kind(0.0), builder.fmul(series, scale))
