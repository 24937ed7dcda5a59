"""Runs lists of kernel calls natively, sharing each among a team of threads.

The calling thread walks the list and posts each divisible call on a board, where
helpers claim its tasks by ticket. Nobody waits for a helper that has claimed
nothing, and a whole burst runs without the GIL. Numba's `prange` would open a
parallel region for each call, and its OpenMP layer does not survive the fork that
starts vLLM's engine.
"""

import ctypes
import os
import struct
import threading
from functools import cache
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from vllm.utils.torch_utils import available_cpu_count

from vllm_plugin_zero.cpu.kernels.atomics import (
    atomic_add,
    atomic_load,
    compare_and_swap,
    pause,
    yield_core,
)
from vllm_plugin_zero.cpu.kernels.compiler import compile_native, inlined
from vllm_plugin_zero.cpu.kernels.pointers import (
    I64,
    Pointer,
    address_of,
    at,
    pointer_to,
)

# A call is: function, items, tasks, whether those taper, integer and pointer arguments,
# float arguments.
MAX_WORDS, MAX_FLOATS = 34, 4
CALL = struct.Struct(f"4q{MAX_WORDS}q{MAX_FLOATS}d")
_FUNCTION, _ITEMS, _TASKS, _TAPERED, _ARGUMENTS = range(5)
_CALL_WORDS = CALL.size // 8

# The board. Tickets only ever grow, so a late helper cannot claim a stale task.
# Counters that different threads write have a cache line each.
_CLAIMED, _FINISHED, _POSTED, _FIRST_TICKET, _CURRENT_CALL, _BUSY = 0, 8, 16, 17, 18, 24

_SPINS_PER_YIELD = 64
_IDLE_SPINS = 1 << 14  # Outlasts the Python between two kernels of a stock step.


@intrinsic
def _invoke(typer: Any, call: Any, start: Any, stop: Any) -> Any:
    """Call a kernel with every argument slot, whatever it declares.

    The x86-64 and AArch64 conventions pass floats apart from integers and let a
    callee ignore surplus arguments, so this one call site fits all kernels.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        words = [builder.load(builder.gep(args[0], [I64(i)])) for i in range(_CALL_WORDS)]
        floats = [builder.bitcast(w, ir.DoubleType()) for w in words[-MAX_FLOATS:]]
        values = [*args[1:], *words[_ARGUMENTS:-MAX_FLOATS], *floats]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(words[_FUNCTION], kind.as_pointer()), values)

    return types.void(call, types.int64, types.int64), emit


@inlined
def _first_item(call: Pointer, task: int) -> int:
    """Tapering tasks get ever smaller, so that no thread waits long for the last one."""
    items, tasks = call[_ITEMS], call[_TASKS]
    if call[_TAPERED]:
        return items - items * (tasks - task) ** 2 // tasks**2
    return items * task // tasks


@inlined
def _take_tasks(board: Pointer) -> bool:
    worked = False
    while True:
        ticket = atomic_load(board, _CLAIMED)
        if ticket >= atomic_load(board, _POSTED):
            return worked
        if compare_and_swap(board, _CLAIMED, ticket, ticket + 1):
            call = pointer_to(board[_CURRENT_CALL], np.int64)
            task = ticket - board[_FIRST_TICKET]
            start, stop = _first_item(call, task), _first_item(call, task + 1)
            if start < stop:
                _invoke(call, start, stop)
            atomic_add(board, _FINISHED, 1)
            worked = True


@inlined
def _spin(spins: int) -> int:
    pause()
    if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
        yield_core()
    return spins + 1


@inlined
def _share(board: Pointer, call: Pointer) -> None:
    board[_CURRENT_CALL] = address_of(call)
    board[_FIRST_TICKET] = board[_POSTED]
    atomic_add(board, _POSTED, call[_TASKS])
    _take_tasks(board)
    spins = 0
    while atomic_load(board, _FINISHED) < board[_POSTED]:
        spins = _spin(spins)


def _lead(
    board: Pointer, calls: Pointer, count: int, repeats: int, go_on: Pointer
) -> int:
    for passes in range(1, repeats + 1):
        for index in range(count):
            call = at(calls, index * _CALL_WORDS)
            if call[_TASKS] == 1:
                _invoke(call, 0, call[_ITEMS])
            else:
                _share(board, call)
        if address_of(go_on) and not go_on[0]:
            return passes
    return repeats


def _help(board: Pointer) -> None:
    spins = 0
    while spins < _IDLE_SPINS or atomic_load(board, _BUSY):
        spins = 0 if _take_tasks(board) else _spin(spins)


def thread_count() -> int:
    """The user's figure, or else the cores that affinity and quota leave."""
    chosen = "NUMBA_NUM_THREADS" in os.environ
    return numba.config.NUMBA_NUM_THREADS if chosen else available_cpu_count()


class Team:
    """The threads of this process that run kernels."""

    def __init__(self) -> None:
        self.size = thread_count()
        words, size = types.CPointer(types.int64), types.int64
        self._code = (
            compile_native(_lead, size(words, words, size, size, words)),
            compile_native(_help, types.void(words)),
        )
        pointer, integer = ctypes.c_void_p, ctypes.c_int64
        self._lead = ctypes.CFUNCTYPE(
            integer, pointer, pointer, integer, integer, pointer
        )(self._code[0].address)
        self._help = ctypes.CFUNCTYPE(None, pointer)(self._code[1].address)
        self._board = (ctypes.c_int64 * 32)()
        self._leading = threading.Lock()
        self._wanted = threading.Event()
        self._helpers = 0

    def run(self, calls: bytes, divided: bool, repeats: int = 1, go_on: int = 0) -> int:
        """Run packed calls in order. `divided` says that some have several tasks.

        Repeating ends early once the int64 at the address `go_on` is 0. Returns the
        number of passes.
        """
        count = len(calls) // CALL.size
        if not divided:
            return self._lead(None, calls, count, repeats, go_on)
        with self._leading:
            self._board[_BUSY] = 1
            try:
                if not self._wanted.is_set():
                    self._wake_helpers()
                return self._lead(self._board, calls, count, repeats, go_on)
            finally:
                self._board[_BUSY] = 0

    def _wake_helpers(self) -> None:
        self._wanted.set()
        while self._helpers < self.size - 1:
            self._helpers += 1
            threading.Thread(target=self._serve, name="zero-kernel", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._help(self._board)
            self._wanted.clear()
            if not self._board[_BUSY]:
                self._wanted.wait()


@cache
def team() -> Team:
    return Team()


os.register_at_fork(after_in_child=team.cache_clear)
