"""Shares a round's masks among threads, if they are costly enough for that to pay."""

import time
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
        own, *parts = (range(first, requests, threads) for first in range(threads))
        futures = {part: self._pool.submit(_timed, work, part) for part in parts}
        seconds = _timed(work, own)
        for part, future in futures.items():
            # A thread that has not started may have no core, so take its part back.
            seconds += _timed(work, part) if future.cancel() else future.result()
        each = seconds / (requests * masks_each)
        self._mask_seconds += _SMOOTHING * (each - self._mask_seconds)

    def shutdown(self) -> None:
        self._pool.shutdown()


def _timed(work: Work, part: range) -> float:
    """Returns the processor time, which leaves out any wait for the GIL."""
    start = time.thread_time()
    with torch.inference_mode():  # Inference mode is set for each thread.
        work(part)
    return time.thread_time() - start
