"""The CPU as the executor sees it."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from vllm_plugin_zero.cpu import recorder
from vllm_plugin_zero.cpu.kernels import round as kernels
from vllm_plugin_zero.cpu.scratch_pool import ScratchPool
from vllm_plugin_zero.executor.buffers import (
    CommitArgs,
    LogprobArgs,
    NgramArgs,
    PrepareArgs,
    PublishArgs,
)
from vllm_plugin_zero.executor.device import Replay, Timing, Wait, zero_overhead_stream


class CpuDevice:
    torch_device = torch.device("cpu")
    # Recording runs nothing, and so no collective.
    records_on_demand = True

    def __init__(self, threaded: bool) -> None:
        self._stream = zero_overhead_stream(self.torch_device) if threaded else None
        self._pool = ScratchPool()
        self._last_end = 0.0
        # Whether a request is still unfinished after the latest commit.
        self._go_on = torch.zeros(1, dtype=torch.int64)

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(like)

    def recording(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def record(self, function: Callable[[], None]) -> Replay:
        return partial(recorder.record(function, self._pool), go_on=self._go_on)

    def submit(self, work: Callable[[], object], follows: bool) -> Wait:
        def timed() -> Timing:
            start = time.perf_counter()
            idle = start - self._last_end if follows else 0.0
            with torch.inference_mode():
                work()
            self._last_end = time.perf_counter()
            return Timing(self._last_end - start, idle)

        if self._stream is not None:
            return self._stream.submit(timed).result
        timing = timed()
        return lambda: timing

    def known_done(self, members: torch.Tensor, done: torch.Tensor) -> bool:
        kernels.any_unfinished[len(members)](self._go_on, members, done)
        return not self._go_on.item()

    def fence(self) -> None:
        # Tensor operations run at once here, so their only way to queue is to wait.
        if self._stream is not None:
            self._stream.synchronize()

    def bind_thread(self) -> None:
        pass

    def prepare(self, rows: int, args: PrepareArgs) -> None:
        kernels.prepare[rows](*args)

    def commit(self, rows: int, args: CommitArgs) -> None:
        kernels.commit[rows](*args)
        kernels.any_unfinished[rows](self._go_on, args.live_rows, args.done)

    def publish(self, rows: int, args: PublishArgs) -> None:
        kernels.publish[rows](*args)

    def measure_ngram(self, rows: int, args: NgramArgs) -> None:
        kernels.measure_ngram[rows](*args)

    def keep_logprobs(self, rows: int, args: LogprobArgs) -> None:
        kernels.keep_logprobs[rows](*args)
