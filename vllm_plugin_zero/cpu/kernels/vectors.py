"""What this processor can do, and the LLVM instructions that the vector loops share."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, codegen, config

from vllm_plugin_zero.cpu.kernels.pointers import I32, widen

FEATURES = {
    feature[1:]
    for feature in (config.CPU_FEATURES or codegen.get_host_cpu_features()).split(",")
    if feature.startswith("+")
}
# NEON has 32 registers of 4 floats, which LLVM pairs into as many of 8 as AVX2 has.
LANES = 16 if "avx512f" in FEATURES else 8


def call(builder: Any, name: str, result: ir.Type, *args: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, args)


def load_as(builder: Any, pointer: Any, kind: ir.Type) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def load_vector(builder: Any, pointer: Any, stored: Any, lanes: int) -> Any:
    """As float32."""
    raw = load_as(builder, pointer, ir.VectorType(pointer.type.pointee, lanes))
    return widen(builder, raw, stored)


def store_vector(builder: Any, vector: Any, pointer: Any) -> None:
    builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)


def multiply_add(builder: Any, a: Any, b: Any, total: Any) -> None:
    """Emit `*total += a * b`, fused where the processor can."""
    name = f"fmuladd.v{a.type.count}f32"
    builder.store(call(builder, name, a.type, a, b, builder.load(total)), total)


def shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(lanes))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle(builder, one, one, [0] * lanes)


def prefetch(builder: Any, pointer: Any) -> None:
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    call(builder, "prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))
