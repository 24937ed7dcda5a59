"""`@kernel`: a Numba function that is launched on tensors, as a Triton one is."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from itertools import chain, islice
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple

import torch
from numba import types

from vllm_plugin_zero.cpu.kernels.compiler import compile_native
from vllm_plugin_zero.cpu.kernels.pointers import BFLOAT16, FLOAT16
from vllm_plugin_zero.cpu.kernels.team import CALL, MAX_FLOATS, MAX_WORDS, team

# Multiply-adds below which a task is not worth handing to another thread.
_GRAIN = 1 << 16
# Spare tasks even out threads that the system interrupts.
_TASKS_PER_THREAD = 4
# Multiply-adds from which a kernel's last tasks are made smaller than its first.
_TAPER_FROM = 1 << 26

_ARGUMENT_TYPES = {
    torch.float32: types.CPointer(types.float32),
    torch.bfloat16: types.CPointer(BFLOAT16),
    torch.float16: types.CPointer(FLOAT16),
    torch.bool: types.CPointer(types.uint8),
    torch.uint8: types.CPointer(types.uint8),
    torch.int8: types.CPointer(types.int8),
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


class _Layout(NamedTuple):
    """How arguments of certain Python types are packed into a call."""

    kinds: tuple[Any, ...]  # A tensor's is to be replaced by its dtype.
    tensors: tuple[int, ...]
    # From the arguments and a final zero, to a call's words and floats.
    arrange: Callable[[list[Any]], tuple[Any, ...]]


@cache
def _layout(*classes: type) -> _Layout:
    zero = len(classes)
    kinds = tuple(
        None if cls is NoneType else float if issubclass(cls, float) else int
        for cls in classes
    )
    tensors = tuple(i for i, cls in enumerate(classes) if issubclass(cls, torch.Tensor))
    words = [i if kind else zero for i, kind in enumerate(kinds) if kind is not float]
    floats = [i for i, kind in enumerate(kinds) if kind is float]
    words += [zero] * (MAX_WORDS - len(words))
    floats += [zero] * (MAX_FLOATS - len(floats))
    return _Layout(kinds, tensors, itemgetter(*words, *floats))


class Kernel:
    """A function `f(start, stop, *arguments)` that works on a range of items.

    `f[items](*arguments)` runs it on one thread; `f[items, cost](*arguments)`, with
    an item's cost in multiply-adds, shares the range if that pays. A third number says
    how many neighbouring items share work, and are best left in one task.

    A tensor arrives as a pointer to its first element and None as a null pointer, also
    within a named tuple. One version is compiled, and cached on disk, for each
    combination of dtypes.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function
        self.parameters = tuple(inspect.signature(function).parameters)[2:]
        # A named tuple is passed field by field, which is how LLVM passes a struct.
        annotations = inspect.get_annotations(function)
        self._groups: dict[int, Any] = {
            index: group
            for index, name in enumerate(self.parameters)
            if hasattr(group := annotations.get(name), "_fields")
        }
        self._versions: dict[tuple[Any, ...], Any] = {}

    def __getitem__(self, grid: int | tuple[int, ...]) -> Callable[..., None]:
        if isinstance(grid, int):
            return partial(self._launch, grid, 1, False)
        items, cost, together = (*grid, 1, 1)[:3]
        threads = team().size
        most = min(threads * _TASKS_PER_THREAD, max(items // together, threads))
        tasks = min(items, items * cost // _GRAIN, most)
        if threads < tasks < items:
            tasks -= tasks % threads
        tapered = items * cost >= _TAPER_FROM and items >= 2 * tasks
        return partial(self._launch, items, max(tasks, 1) if threads > 1 else 1, tapered)

    def _launch(self, items: int, tasks: int, tapered: bool, *arguments: Any) -> None:
        if self._groups:
            arguments = tuple(
                chain.from_iterable(
                    a if isinstance(a, tuple) else (a,) for a in arguments
                )
            )
        # A stock step makes hundreds of launches, so only tensors get a look here.
        layout = _layout(*map(type, arguments))
        values, kinds = [*arguments, 0], [*layout.kinds]
        for i in layout.tensors:
            values[i], kinds[i] = arguments[i].data_ptr(), arguments[i].dtype
        version = self._versions.get(key := tuple(kinds)) or self._compile(key)
        call = CALL.pack(version.address, items, tasks, tapered, *layout.arrange(values))
        if (record := recorder.get()) is not None:
            record(call, tasks > 1, arguments)
        else:
            team().run(call, tasks > 1)

    def _compile(self, kinds: tuple[Any, ...]) -> Any:
        if unknown := [kind for kind in kinds if kind not in _ARGUMENT_TYPES]:
            raise TypeError(f"{self.function.__name__} cannot take {unknown[0]}")
        flat = (_ARGUMENT_TYPES[kind] for kind in kinds)
        arguments = [
            types.NamedTuple(tuple(islice(flat, len(group._fields))), group)
            if (group := self._groups.get(index))
            else next(flat)
            for index in range(len(self.parameters))
        ]
        signature = types.void(types.int64, types.int64, *arguments)
        self._versions[kinds] = compile_native(self.function, signature)
        return self._versions[kinds]


kernel = Kernel


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """`x` as a matrix whose rows are dense, copied only if it must be."""
    if x.dim() != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()
