"""Atomic operations and spin-wait hints for the thread team."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.pointers import I32


@intrinsic
def atomic_load(typer: Any, words: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.gep(args[0], [args[1]]), "acquire", 8)

    return types.int64(words, types.int64), emit


@intrinsic
def atomic_add(typer: Any, words: Any, index: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), args[2], "acq_rel")

    return types.void(words, types.int64, types.int64), emit


@intrinsic
def compare_and_swap(typer: Any, words: Any, index: Any, old: Any, new: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = builder.gep(args[0], [args[1]])
        outcome = builder.cmpxchg(word, args[2], args[3], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(words, types.int64, types.int64, types.int64), emit


def _call(builder: Any, name: str, returns: ir.Type) -> None:
    kind = ir.FunctionType(returns, [])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])


@intrinsic
def pause(typer: Any) -> Any:
    """Leave the core's execution units to a sibling hardware thread."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if platform.machine() == "x86_64":
            _call(builder, "llvm.x86.sse2.pause", ir.VoidType())

    return types.void(), emit


@intrinsic
def yield_core(typer: Any) -> Any:
    """Let another runnable thread have this core."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _call(builder, "sched_yield", I32)

    return types.void(), emit
