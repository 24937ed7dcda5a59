"""The CPU's counterpart of a CUDA stream: one thread that runs work in order."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


class CpuStream:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "zero-stream")
        self._last: Future[Any] | None = None

    def submit(self, work: Callable[[], T]) -> Future[T]:
        started = threading.Event()

        def run() -> T:
            started.set()
            return work()

        idle = self._last is None or self._last.done()
        self._last = future = self._thread.submit(run)
        if idle:
            # Hand over the GIL, which the work needs until it is in native code.
            started.wait()
        return future

    def synchronize(self) -> None:
        """Wait for all submitted work, and raise the error of the last, if any."""
        last, self._last = self._last, None
        if last is not None:
            last.result()


@cache
def cpu_stream() -> CpuStream:
    return CpuStream()


os.register_at_fork(after_in_child=cpu_stream.cache_clear)
