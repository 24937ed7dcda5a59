"""`@kernel`: a Numba function that is launched on tensors, as a Triton one is."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from numba import types

from vllm_plugin_zero.cpu.kernels.compiler import compile_native
from vllm_plugin_zero.cpu.kernels.pointers import BFLOAT16, FLOAT16
from vllm_plugin_zero.cpu.kernels.team import CALL, MAX_FLOATS, MAX_WORDS, team

# Multiply-adds below which a task is not worth handing to another thread.
_GRAIN = 1 << 16
# Spare tasks even out threads that the system interrupts.
_TASKS_PER_THREAD = 4

_ARGUMENT_TYPES = {
    torch.float32: types.CPointer(types.float32),
    torch.bfloat16: types.CPointer(BFLOAT16),
    torch.float16: types.CPointer(FLOAT16),
    torch.bool: types.CPointer(types.uint8),
    torch.int32: types.CPointer(types.int32),
    torch.int64: types.CPointer(types.int64),
    torch.uint64: types.CPointer(types.int64),
    None: types.CPointer(types.float32),
    int: types.int64,
    float: types.float64,
}

# While a recorder is set, it gets (packed call, divided, arguments) and nothing runs.
recorder: ContextVar[Callable[[bytes, bool, tuple[Any, ...]], None] | None] = ContextVar(
    "recorder", default=None
)


class Kernel:
    """A function `f(start, stop, *arguments)` that works on a range of items.

    `f[items](*arguments)` runs it on one thread; `f[items, cost](*arguments)`, with
    an item's cost in multiply-adds, shares the range if that pays. A tensor arrives
    as a pointer to its first element and None as a null pointer. One version is
    compiled, and cached on disk, for each combination of dtypes.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.parameters = tuple(inspect.signature(function).parameters)[2:]
        self._versions: dict[tuple[Any, ...], Any] = {}

    def __getitem__(self, grid: int | tuple[int, int]) -> Callable[..., None]:
        if isinstance(grid, int):
            return partial(self._launch, grid, 1)
        items, cost = grid
        threads = team().size
        tasks = min(items, items * cost // _GRAIN, threads * _TASKS_PER_THREAD)
        if tasks > threads and tasks < items:
            tasks -= tasks % threads
        return partial(self._launch, items, max(tasks, 1) if threads > 1 else 1)

    def _launch(self, items: int, tasks: int, *arguments: Any) -> None:
        kinds: list[Any] = []
        words, floats = [], []
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                kinds.append(argument.dtype)
                words.append(argument.data_ptr())
            elif isinstance(argument, float):
                kinds.append(float)
                floats.append(argument)
            else:
                kinds.append(None if argument is None else int)
                words.append(argument or 0)
        version = self._versions.get(key := tuple(kinds)) or self._compile(key)
        words += [0] * (MAX_WORDS - len(words))
        floats += [0.0] * (MAX_FLOATS - len(floats))
        call = CALL.pack(version.address, items, tasks, *words, *floats)
        if (record := recorder.get()) is not None:
            record(call, tasks > 1, arguments)
        else:
            team().run(call, tasks > 1)

    def _compile(self, kinds: tuple[Any, ...]) -> Any:
        if unknown := [kind for kind in kinds if kind not in _ARGUMENT_TYPES]:
            raise TypeError(f"{self.function.__name__} cannot take {unknown[0]}")
        arguments = (_ARGUMENT_TYPES[kind] for kind in kinds)
        signature = types.void(types.int64, types.int64, *arguments)
        self._versions[kinds] = compile_native(self.function, signature)
        return self._versions[kinds]


kernel = Kernel


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """`x` as a matrix whose rows are dense, copied only if it must be."""
    if x.dim() != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()
