"""Records a function's kernels and ATen calls, as strictly as CUDA graph capture.

Nothing runs while recording. A replay uses the addresses that were seen and none
of the function's Python, and a host read is an error. So a stale buffer or a
baked-in branch shows up on the CPU just as it would on a GPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves, tree_map_only

from vllm_plugin_zero.cpu.kernels import launch
from vllm_plugin_zero.cpu.kernels.team import team
from vllm_plugin_zero.cpu.lowering import lower
from vllm_plugin_zero.cpu.scratch_pool import ScratchPool

aten = torch.ops.aten
_ALLOCATIONS = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty)
_HOST_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)


class RecordingError(RuntimeError):
    """The function does something that a CUDA graph could not hold."""


@dataclass
class _NativeRun:
    """Consecutive kernel launches, replayed in one native call."""

    calls: bytes = b""
    divided: bool = False

    def __call__(self) -> None:
        team().run(self.calls, self.divided)


@dataclass
class Recording:
    steps: list[Callable[[], Any]] = field(default_factory=list)
    # Keeps valid every address that the steps hold.
    memory: dict[int, Any] = field(default_factory=dict)

    @property
    def is_native(self) -> bool:
        """Whether a replay needs no Python at all."""
        return len(self.steps) == 1 and isinstance(self.steps[0], _NativeRun)

    def add_calls(self, calls: bytes, divided: bool) -> None:
        if not self.steps or not isinstance(self.steps[-1], _NativeRun):
            self.steps.append(_NativeRun())
        run = cast(_NativeRun, self.steps[-1])
        run.calls += calls
        run.divided |= divided

    def extend(self, other: "Recording") -> None:
        self.memory |= other.memory
        for step in other.steps:
            if isinstance(step, _NativeRun):
                self.add_calls(step.calls, step.divided)
            else:
                self.steps.append(step)

    def __call__(self, repeats: int = 1, go_on: torch.Tensor | None = None) -> int:
        """Replay, until the int64 `go_on` is 0 after a pass. Returns the passes made."""
        if self.is_native:
            run = cast(_NativeRun, self.steps[0])
            flag = 0 if go_on is None else go_on.data_ptr()
            return team().run(run.calls, run.divided, repeats, flag)
        for passes in range(1, repeats + 1):
            for step in self.steps:
                step()
            if go_on is not None and not go_on.item():
                return passes
        return repeats


@contextmanager
def recording(pool: ScratchPool) -> Iterator[Recording]:
    recorder = _Recorder(pool)
    token = launch.recorder.set(recorder.add_launch)
    try:
        # Dynamo would trace the recorder.
        with torch.compiler.set_stance("force_eager"), _NoHostReads(), recorder:
            yield recorder.recording
    finally:
        launch.recorder.reset(token)


def record(function: Callable[[], Any], pool: ScratchPool) -> Recording:
    with recording(pool) as recorded:
        function()
    return recorded


def opaque_call(function: Callable[..., Any], *tensors: Any) -> None:
    """Run, or record as one step, a library call that only works in place."""
    if isinstance(recorder := _get_current_dispatch_mode(), _Recorder):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            pinned = tree_map_only(torch.Tensor, recorder.pool.pin, tensors)
        recorder.recording.steps.append(partial(function, *pinned))
    else:
        function(*tensors)


class _NoHostReads(TorchFunctionMode):
    """Catches the reads that bypass the dispatcher."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _HOST_READS:
            raise RecordingError(f"Tensor.{func.__name__}() reads device data")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    def __init__(self, pool: ScratchPool) -> None:
        super().__init__()
        self.pool = pool
        self.recording = Recording(memory={0: pool})

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard imports Dynamo.

    def add_launch(self, call: bytes, divided: bool, arguments: tuple[Any, ...]) -> None:
        self.recording.add_calls(call, divided)
        with torch._C.DisableTorchFunction():
            for argument in arguments:
                if isinstance(argument, torch.Tensor):
                    storage = argument.untyped_storage()
                    if not self.pool.owns(storage):
                        self.recording.memory[storage.data_ptr()] = storage

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in _ALLOCATIONS:
            with torch._C.DisableTorchFunction():
                return self.pool.lend(func(*args, **kwargs))
        with self:  # Composites such as `reshape` are sometimes views, sometimes not.
            result = func.decompose(*args, **kwargs)
            if result is NotImplemented:
                result = lower(func, args, kwargs)
        if result is not NotImplemented:
            return result
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            return self._add_operator(func, args, kwargs)

    def _add_operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.overloadpacket is aten.set_ or func.namespace == "c10d":
            # `set_` is how Triton's interpreter takes its arguments.
            raise RecordingError(f"{func} cannot be recorded")
        shapes = _infer_shapes(func, args, kwargs)
        pinned = tree_map_only(torch.Tensor, self.pool.pin, (args, kwargs))
        call = partial(func, *pinned[0], **pinned[1])
        if func._schema.is_mutable:
            self.recording.steps.append(call)
            return _mutated(func, args, kwargs)
        result = tree_map_only(torch.Tensor, self.pool.lend, shapes)
        outputs = [self.pool.pin(tensor) for tensor in tree_leaves(result)]
        self.recording.steps.append(partial(_run_into, outputs, call))
        return result


def _infer_shapes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `func` without data, which fails if its result depends on any."""

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
        )

    args, kwargs = tree_map_only(torch.Tensor, blank, (args, kwargs))
    if any(argument.name == "device" for argument in func._schema.arguments):
        kwargs["device"] = torch.device("meta")
    try:
        return func(*args, **kwargs)
    except (RuntimeError, NotImplementedError) as error:
        raise RecordingError(
            f"{func} reads device data or has a data-dependent shape: {error}"
        ) from error


def _mutated(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What an in-place or `out=` operator returns: the arguments that it writes."""
    written = [
        args[i] if i < len(args) else kwargs[argument.name]
        for i, argument in enumerate(func._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    returned = written[: len(func._schema.returns)]
    return tuple(returned) if len(returned) > 1 else next(iter(returned), None)


def _run_into(outputs: list[torch.Tensor], call: Callable[[], Any]) -> None:
    result = call()
    if isinstance(result, torch.Tensor):
        outputs[0].copy_(result)
    else:
        torch._foreach_copy_(outputs, list(result))
