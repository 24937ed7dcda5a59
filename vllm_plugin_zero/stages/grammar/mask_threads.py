"""Shares a round's masks among threads, if they are costly enough for that to pay."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from vllm_plugin_zero.executor.device import Device

# Cheaper masks are mostly Python, for which threads would only take turns at the GIL.
COSTLY_MASK_SECONDS = 5e-5
# A mask's cost varies many times over with its grammar's state, so average for long.
_SMOOTHING = 0.02

Work = Callable[[range], None]


class MaskThreads:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._pool = ThreadPoolExecutor(
            device.host_threads, "zero-mask", device.bind_thread
        )
        self._mask_seconds = 0.0

    def run(self, work: Work, requests: int, masks_each: int) -> None:
        """Call `work` with parts of `range(requests)` that cover it."""
        costly = self._mask_seconds >= COSTLY_MASK_SECONDS
        threads = min(requests, self._device.host_threads) if costly else 1
        parts = deque(range(first, requests, threads) for first in range(threads))
        others = [self._pool.submit(_claim, work, parts) for _ in range(threads - 1)]
        seconds = _claim(work, parts)
        for other in others:
            if not other.cancel():  # A thread that has not started may have no core.
                seconds += other.result()
        each = seconds / (requests * masks_each)
        self._mask_seconds += _SMOOTHING * (each - self._mask_seconds)

    def shutdown(self) -> None:
        self._pool.shutdown()


def _claim(work: Work, parts: deque[range]) -> float:
    """Returns the processor time, which leaves out any wait for the GIL."""
    start = time.thread_time()
    with torch.inference_mode():  # Inference mode is set for each thread.
        while True:
            try:
                part = parts.popleft()
            except IndexError:
                return time.thread_time() - start
            work(part)
