"""The dedicated stream of each device."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class CpuStream:
    """One thread that runs work in order, as a CUDA stream does."""

    def __init__(self, initializer: Callable[[], None] | None = None) -> None:
        self._thread = ThreadPoolExecutor(1, "zero-stream", initializer)
        self._last: Future[Any] | None = None

    def submit(self, work: Callable[[], T]) -> Future[T]:
        started = threading.Event()

        def run() -> T:
            started.set()
            with torch.inference_mode():
                return work()

        idle = not self.is_busy()
        self._last = future = self._thread.submit(run)
        if idle:
            # Hand over the GIL, which the work needs until it is in native code.
            started.wait()
        return future

    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def synchronize(self) -> None:
        """Wait for all submitted work, and raise the error of the last, if any."""
        last, self._last = self._last, None
        if last is not None:
            last.result()


def zero_overhead_stream(device: torch.device | str) -> Any:
    """The device's one dedicated stream: a `torch.cuda.Stream`, or a `CpuStream`."""
    device = torch.device(device)
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return _cuda_stream(index)
    if device.type == "cpu":
        return _cpu_stream()
    raise ValueError(f"device={device} has no dedicated stream: use cuda or cpu")


_cuda_stream = cache(lambda index: torch.cuda.Stream(index))
_cpu_stream = cache(CpuStream)
os.register_at_fork(after_in_child=_cpu_stream.cache_clear)
