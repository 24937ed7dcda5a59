"""Raw pointers for kernels: arithmetic, and float access in any storage type.

Numba has no 16-bit floats on the CPU, so the pointer's integer type is the tag:
uint16 for bfloat16 and int16 for float16. All arithmetic is float32.
"""

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic

Pointer: TypeAlias = Any

BFLOAT16 = types.uint16
FLOAT16 = types.int16
PAIR = types.int32  # Of bfloat16.
F32, I16, I32, I64 = ir.FloatType(), ir.IntType(16), ir.IntType(32), ir.IntType(64)


def shaped_like(value: ir.Value, element: ir.Type) -> ir.Type:
    """`element`, or a vector of it if `value` is a vector."""
    if isinstance(value.type, ir.VectorType):
        return ir.VectorType(element, value.type.count)
    return element


def widen(builder: ir.IRBuilder, raw: ir.Value, stored: types.Type) -> ir.Value:
    """Emit the conversion of a stored scalar or vector to float32."""
    floats = shaped_like(raw, F32)
    if stored == BFLOAT16:
        words = shaped_like(raw, I32)
        shifted = builder.shl(builder.zext(raw, words), ir.Constant(words, 16))
        return builder.bitcast(shifted, floats)
    if stored == FLOAT16:
        halves = builder.bitcast(raw, shaped_like(raw, ir.HalfType()))
        return builder.fpext(halves, floats)
    if stored == types.int8:
        return builder.sitofp(raw, floats)
    if stored != types.float32:
        raise TypeError(f"expected a pointer to floats, not to {stored}")
    return raw


def narrow(builder: ir.IRBuilder, value: ir.Value, stored: types.Type) -> ir.Value:
    """Emit the rounding of a float32 scalar or vector to its storage type."""
    words, halves = shaped_like(value, I32), shaped_like(value, I16)
    if stored == FLOAT16:
        rounded = builder.fptrunc(value, shaped_like(value, ir.HalfType()))
        return builder.bitcast(rounded, halves)
    if stored == BFLOAT16:  # Round to nearest even, and keep NaN a NaN.
        bits = builder.bitcast(value, words)
        odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        rounded = builder.add(bits, builder.add(odd, words(0x7FFF)))
        top = builder.trunc(builder.lshr(rounded, words(16)), halves)
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.select(is_nan, halves(0x7FC0), top)
    return value


@intrinsic
def load(typer: Any, pointer: Any, index: Any) -> Any:
    """`pointer[index]` as float32."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        raw = builder.load(builder.gep(args[0], [args[1]]))
        return widen(builder, raw, pointer.dtype)

    return types.float32(pointer, types.int64), emit


@intrinsic
def store(typer: Any, pointer: Any, index: Any, value: Any) -> Any:
    """`pointer[index] = value`, rounded to the storage type."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        narrowed = narrow(builder, args[2], pointer.dtype)
        builder.store(narrowed, builder.gep(args[0], [args[1]]))

    return types.void(pointer, types.int64, types.float32), emit


@intrinsic
def at(typer: Any, pointer: Any, offset: Any) -> Any:
    """`pointer + offset`, in elements."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [args[1]])

    return pointer(pointer, types.int64), emit


@intrinsic
def address_of(typer: Any, pointer: Any) -> Any:
    """The pointer as an integer: 0 if the kernel was given None."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], I64)

    return types.int64(pointer), emit


@intrinsic
def as_word(typer: Any, value: Any) -> Any:
    """An argument that is a pointer in some launches and an integer in others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_pointer = isinstance(value, types.CPointer)
        return builder.ptrtoint(args[0], I64) if is_pointer else args[0]

    return types.int64(value), emit


@intrinsic
def pointer_to(typer: Any, address: Any, element: Any) -> Any:
    """A pointer to `element` (such as `np.int32`) at an integer address."""
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, element), emit


@intrinsic
def typed_like(typer: Any, pointer: Any, other: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], args[1].type)

    return other(pointer, other), emit


@intrinsic(prefer_literal=True)
def scratch(typer: Any, count: Any, element: Any) -> Any:
    """Uninitialised stack memory, alive until the calling function returns.

    A thread's stack may be small, so `count` must be a constant.
    """
    if not isinstance(count, types.IntegerLiteral):
        raise TypingError("scratch needs a constant size; use workspace for any other")
    result = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = context.get_data_type(result.dtype)
        memory = cgutils.alloca_once(builder, kind, size=count.literal_value)
        memory.align = 64
        return memory

    return result(count, element), emit
