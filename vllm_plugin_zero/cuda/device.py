"""An NVIDIA GPU as the executor sees it."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.config import VllmConfig
from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
from vllm.distributed.parallel_state import graph_capture
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture

from vllm_plugin_zero.executor.device import Graph, Lap, Replay, Wait, timed
from vllm_plugin_zero.executor.streams import CpuStream, zero_overhead_stream
from vllm_plugin_zero.hijack import hijacked
from vllm_plugin_zero.upstream.sampler import top_k_scratch
from vllm_plugin_zero.worker.ranks import RankFailure


class CudaDevice:
    # A capture stalls the device and needs memory that the KV cache will take.
    records_on_demand = False

    def __init__(
        self, device: torch.device, vllm_config: VllmConfig, threaded: bool
    ) -> None:
        self.torch_device = device
        self._vllm_config = vllm_config
        # Set once vLLM has captured. Rounds share its memory pool and capture stream:
        # some kernels need a workspace for each stream, and vLLM allows no new ones.
        self.graph_manager: Any = None
        self._last_lap: torch.cuda.Event | None = None
        # Kept until shutdown, used or not. With a graph, torch frees the cuBLAS workspace
        # of its capture stream, whose address vLLM's graphs hold too.
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._borrowed: dict[int, torch.Tensor] = {}
        self._damage: str | None = None
        # Launches the bursts in which the host waits for each round, so that the
        # engine's thread is free to hand out the tokens of the burst before.
        self._launcher = CpuStream(self.bind_thread) if threaded else None
        # Further threads would mostly wait for the GIL.
        self.host_threads = min(len(os.sched_getaffinity(0)), 4) if threaded else 1

    def kernels(self, stage: str) -> ModuleType:
        return import_module(f"{__package__}.stage_kernels.{stage}")

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)

    @contextmanager
    def recording(self) -> Iterator[None]:
        if self.graph_manager is None:
            yield
            return
        capture = graph_capture(self.torch_device, self.graph_manager.capture_stream)
        # A collection could free a CUDA object in mid-capture, which voids the graph.
        with freeze_gc_for_cudagraph_capture(), ExitStack() as stack, capture as context:
            try:
                yield
            except Exception as error:
                if isinstance(error, RankFailure):
                    self._damage = "the ranks have captured different collectives"
                stack.enter_context(_no_buffers_registered())
                raise
        torch.cuda.current_stream().wait_stream(context.stream)

    def record(self, function: Callable[[], None]) -> Graph:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with (
            capture_pool(self.graph_manager.pool, self._vllm_config) as pool,
            torch.cuda.graph(graph, pool, stream=torch.cuda.current_stream()),
        ):
            function()
        # The graph holds the address of vLLM's top-k scratch, which vLLM frees when it
        # needs a larger one. Keep it alive.
        self._borrowed |= {id(tensor): tensor for tensor in top_k_scratch()}
        return lambda: graph.replay()

    def damage(self) -> str | None:
        try:
            torch.cuda.synchronize()
        except RuntimeError:  # After a kernel's fault, every call of the process fails.
            return "the GPU has faulted"
        return self._damage

    def shutdown(self) -> None:
        self.graph_manager, self._graphs, self._borrowed = None, [], {}

    def loop(
        self, graphs: Sequence[Graph], members: torch.Tensor, done: torch.Tensor
    ) -> Replay:
        def replay(rounds: int) -> int:
            for _ in range(rounds):
                for graph in graphs:
                    graph()
            return rounds

        return replay

    def submit(self, work: Callable[[], object], waits: bool) -> Wait:
        if not waits or self._launcher is None:
            return timed(self, work)
        launched = self._launcher.submit(lambda: timed(self, work))
        return lambda: launched.result()()

    def lap(self) -> Lap:
        # A blocking event sleeps instead of polling under the driver's lock.
        event = torch.cuda.Event(enable_timing=True, blocking=True)
        event.record()
        before, self._last_lap = self._last_lap or event, event

        def seconds() -> float:
            event.synchronize()
            return before.elapsed_time(event) / 1e3

        return Lap(seconds, before.query())

    def is_busy(self) -> bool:
        if self._launcher is not None and self._launcher.is_busy():
            return True
        return self._last_lap is not None and not self._last_lap.query()

    def mark(self) -> Callable[[], object]:
        event = torch.cuda.Event(blocking=True)
        event.record()
        return event.synchronize

    def known_done(self, members: torch.Tensor, done: torch.Tensor) -> bool:
        return False

    def fence(self) -> None:
        if self._launcher is not None:
            self._launcher.synchronize()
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
        # Otherwise this thread opens a context on GPU 0.
        torch.cuda.set_device(self.torch_device)
        torch.cuda.set_stream(zero_overhead_stream(self.torch_device))


def _no_buffers_registered() -> AbstractContextManager[None]:
    """vLLM registers a capture's all-reduce buffers even if the capture has failed. After
    a fault, or with unequal numbers on the ranks, that crashes and hides the cause."""
    reason = "register no all-reduce buffers for graphs that will never be replayed"
    return hijacked(
        CustomAllreduce, "register_graph_buffers", lambda self: None, reason=reason
    )
