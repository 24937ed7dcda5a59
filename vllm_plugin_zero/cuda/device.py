"""An NVIDIA GPU as the executor sees it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import graph_capture

from vllm_plugin_zero.cuda import kernels
from vllm_plugin_zero.executor.device import Replay, Timing, Wait


class CudaDevice:
    # A capture stalls the device and needs memory that the KV cache will take.
    records_on_demand = False

    prepare = staticmethod(kernels.prepare)
    commit = staticmethod(kernels.commit)
    publish = staticmethod(kernels.publish)
    measure_ngram = staticmethod(kernels.measure_ngram)
    keep_logprobs = staticmethod(kernels.keep_logprobs)

    def __init__(self, device: torch.device, vllm_config: VllmConfig) -> None:
        self.torch_device = device
        self._vllm_config = vllm_config
        # vLLM's manager, once it has captured. Rounds share its memory pool, and
        # its stream, by which some kernels key workspaces that are locked by now.
        self.graph_manager: Any = None
        self._last_end: torch.cuda.Event | None = None

    def buckets(self, max_rows: int) -> list[int]:
        sizes = [1, 2, 4, *range(8, 64, 8), *range(64, max_rows, 16)]
        return [size for size in sizes if size < max_rows] + [max_rows]

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    def recording(self) -> AbstractContextManager[Any]:
        if self.graph_manager is None:
            return nullcontext()
        return graph_capture(self.torch_device, self.graph_manager.capture_stream)

    def record(self, function: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with (
            capture_pool(self.graph_manager.pool, self._vllm_config) as pool,
            torch.cuda.graph(graph, pool, stream=torch.cuda.current_stream()),
        ):
            function()

        def replay(rounds: int) -> None:
            for _ in range(rounds):
                graph.replay()

        return replay

    def submit(self, work: Callable[[], None], follows: bool) -> Wait:
        start = torch.cuda.Event(enable_timing=True)
        # A blocking event sleeps instead of polling under the driver's lock.
        end = torch.cuda.Event(enable_timing=True, blocking=True)
        start.record()
        work()
        end.record()
        previous, self._last_end = self._last_end if follows else None, end

        def wait() -> Timing:
            end.synchronize()
            idle = 0.0 if previous is None else previous.elapsed_time(start)
            return Timing(start.elapsed_time(end) / 1e3, idle / 1e3)

        return wait

    def fence(self) -> None:
        pass  # The dedicated stream is the current one, so all is in order.

    def bind_thread(self) -> None:
        torch.cuda.set_device(self.torch_device)  # Or it opens a context on GPU 0.
