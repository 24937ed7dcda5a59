"""An NVIDIA GPU as the executor sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import graph_capture
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.v1.sample.ops import topk_topp_triton

from vllm_plugin_zero.cuda import kernels
from vllm_plugin_zero.executor.device import Replay, Timing, Wait, zero_overhead_stream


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
        self._borrowed: list[Any] = []

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    @contextmanager
    def recording(self) -> Iterator[None]:
        if self.graph_manager is None:
            yield
            return
        capture = graph_capture(self.torch_device, self.graph_manager.capture_stream)
        # A collection could free a CUDA object in mid-capture, which voids the graph.
        with freeze_gc_for_cudagraph_capture(), capture as context:
            yield
        torch.cuda.current_stream().wait_stream(context.stream)

    def record(self, function: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with (
            capture_pool(self.graph_manager.pool, self._vllm_config) as pool,
            torch.cuda.graph(graph, pool, stream=torch.cuda.current_stream()),
        ):
            function()
        # The graph holds the address of vLLM's top-k scratch, which vLLM frees when it
        # needs a larger one. Keep it alive.
        self._borrowed += [
            *topk_topp_triton._TRITON_BUFFER_CACHE.values(),
            *topk_topp_triton._TRITON_TABLE_CACHE.values(),
            *topk_topp_triton._TRITON_SPLIT_CACHE.values(),
        ]

        def replay(rounds: int) -> int:
            for _ in range(rounds):
                graph.replay()
            return rounds

        return replay

    def submit(self, work: Callable[[], object], follows: bool) -> Wait:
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

    def known_done(self, members: torch.Tensor, done: torch.Tensor) -> bool:
        return False

    def fence(self) -> None:
        # All work is on the dedicated stream, and so in order. But the current stream
        # is the thread's own, and Ray runs steps on a thread that it starts later.
        if torch.cuda.current_stream() == torch.cuda.default_stream():
            self.use_dedicated_stream()

    def use_dedicated_stream(self) -> None:
        """vLLM orders its output copies and KV block reuse by the current stream."""
        stream = zero_overhead_stream("cuda")
        stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_stream(stream)

    def bind_thread(self) -> None:
        torch.cuda.set_device(self.torch_device)  # Or it opens a context on GPU 0.
