"""The CPU as the executor sees it."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from types import ModuleType

import torch

from vllm_plugin_zero.cpu import recorder
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer
from vllm_plugin_zero.cpu.scratch_pool import ScratchPool
from vllm_plugin_zero.executor import zero_overhead_stream
from vllm_plugin_zero.executor.device import Graph, Lap, Replay, Wait, timed


class CpuDevice:
    torch_device = torch.device("cpu")
    # Recording runs nothing, and so no collective.
    records_on_demand = True
    host_threads = 1  # The kernels' team has every core.

    def __init__(self, threaded: bool) -> None:
        self._stream = zero_overhead_stream(self.torch_device) if threaded else None
        self._pool = ScratchPool()
        self._last_lap = 0.0
        # Whether a request is still unfinished after the latest round.
        self._go_on = torch.zeros(1, dtype=torch.int64)

    def kernels(self, stage: str) -> ModuleType:
        return import_module(f"{__package__}.stage_kernels.{stage}")

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like)

    def recording(self) -> AbstractContextManager[object]:
        return nullcontext()

    def record(self, function: Callable[[], None]) -> recorder.Recording:
        return recorder.record(function, self._pool)

    def damage(self) -> None:
        return None

    def loop(
        self, graphs: Sequence[Graph], members: torch.Tensor, done: torch.Tensor
    ) -> Replay:
        """One recording of them all, so that a whole burst can be one native call."""
        check = partial(_any_unfinished[len(members)], self._go_on, members, done)
        joined = recorder.Recording()
        parts: list[Graph] = [*graphs, self.record(check)]
        for graph in parts:
            if isinstance(graph, recorder.Recording):
                joined.extend(graph)
            else:
                joined.steps.append(graph)
        return partial(joined, go_on=self._go_on)

    def submit(self, work: Callable[[], object], waits: bool) -> Wait:
        if self._stream is None:
            return timed(self, work)
        launched = self._stream.submit(lambda: timed(self, work))
        return lambda: launched.result()()

    def lap(self) -> Lap:
        before, self._last_lap = self._last_lap, time.perf_counter()
        seconds = self._last_lap - before
        return Lap(lambda: seconds, caught_up=True)

    def is_busy(self) -> bool:
        return self._stream is not None and self._stream.is_busy()

    def mark(self) -> Callable[[], object]:
        return lambda: None  # A launch returns when its kernel has run.

    def known_done(self, members: torch.Tensor, done: torch.Tensor) -> bool:
        # In NumPy, since a launch would hand the GIL to the engine's thread, and leave
        # the cores idle until it came back.
        rows = members.numpy()
        return bool(done.numpy()[rows[rows >= 0]].all())

    def fence(self) -> None:
        # Tensor operations run at once here, so their only way to queue is to wait.
        if self._stream is not None:
            self._stream.synchronize()

    def bind_thread(self) -> None:
        pass


@kernel
def _any_unfinished(
    start: int, stop: int, answer: Pointer, rows: Pointer, done: Pointer
) -> None:
    answer[0] = 0
    for i in range(start, stop):
        if rows[i] >= 0 and not done[rows[i]]:
            answer[0] = 1
