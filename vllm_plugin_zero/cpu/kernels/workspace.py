"""Working memory for kernels whose needs grow with the model or the input.

Each thread keeps one heap buffer, the largest that it has needed, until it ends. So a
replay allocates nothing and finds the buffer in the processor's cache.
"""

import ctypes
import os
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import I32, pointer_to

# A buffer starts with its capacity, on a cache line of its own.
_LINE = 64
# Cached machine code outlives the process, so it finds the key by name.
_KEY_SYMBOL = "vllm_plugin_zero_workspace_key"

_libc, _key = ctypes.CDLL(None), ctypes.c_uint()
if _error := _libc.pthread_key_create(ctypes.byref(_key), _libc.free):
    raise OSError(_error, os.strerror(_error))
binding.add_symbol(_KEY_SYMBOL, ctypes.addressof(_key))


@intrinsic
def _thread_key(typer: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        known = builder.module.globals.get(_KEY_SYMBOL)
        return builder.load(known or ir.GlobalVariable(builder.module, I32, _KEY_SYMBOL))

    return types.uint32(), emit


@intrinsic
def _out_of_memory(typer: Any) -> Any:
    """End the process: a kernel cannot raise, and must not return wrong results."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        text = context.insert_const_string(builder.module, "a CPU kernel's workspace")
        for name, values in (("perror", [text]), ("abort", [])):
            kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
            function = cgutils.get_or_insert_function(builder.module, kind, name)
            builder.call(function, values)

    return types.void(), emit


_word = types.int64
_get = types.ExternalFunction("pthread_getspecific", _word(types.uint32))
_set = types.ExternalFunction("pthread_setspecific", types.int32(types.uint32, _word))
_allocate = types.ExternalFunction("aligned_alloc", _word(_word, _word))
_free = types.ExternalFunction("free", types.void(_word))


@inlined
def workspace(count: int, element: Any) -> Any:
    """Uninitialised memory for `count` elements, valid until the thread's next call.

    So a kernel calls this once, and divides the result among its arrays.
    """
    size = count * _size_of(element) + _LINE - 1 & -_LINE
    buffer = _get(_thread_key())
    if not buffer or pointer_to(buffer, np.int64)[0] < size:
        _free(buffer)
        buffer = _allocate(_LINE, _LINE + size)
        if not buffer or _set(_thread_key(), buffer):
            _out_of_memory()
        pointer_to(buffer, np.int64)[0] = size
    return pointer_to(buffer + _LINE, element)


@intrinsic
def _size_of(typer: Any, element: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.int64, element.instance_type.bitwidth // 8)

    return types.int64(element), emit
