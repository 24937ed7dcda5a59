"""The CUDA worker, which records its rounds along with vLLM's own graphs."""

from typing import Any

import torch
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_plugin_zero.config import is_zero_no_thread
from vllm_plugin_zero.cuda import backends
from vllm_plugin_zero.cuda.device import CudaDevice
from vllm_plugin_zero.engine.batch_sizes import recorded_sizes
from vllm_plugin_zero.engine.eligibility import config_blocker, graphs_blocker
from vllm_plugin_zero.engine.models import ATTENTION
from vllm_plugin_zero.engine.own_drafts import own_draft_sizes
from vllm_plugin_zero.executor.recordings import start_up_shapes
from vllm_plugin_zero.hijack import install
from vllm_plugin_zero.worker.assembly import loaded_attention, option_sets
from vllm_plugin_zero.worker.runner import ZeroModelRunner
from vllm_plugin_zero.worker.worker import ZeroWorker

# A logit is held in 16 bits, in float32, and again by the sampler's kernels.
_BYTES_PER_LOGIT = 10
_BYTES_PER_GRAPH = 2 << 20


class ZeroCudaRunner(ZeroModelRunner):
    zero_device: CudaDevice

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        # Read `cudagraph_mode` before vLLM lowers it to suit an attention backend. If
        # only images are the reason, rounds can still be recorded.
        self._graphs_blocker = graphs_blocker(self.vllm_config)
        with backends.noting_demands() as self._demands:
            super().load_model(*args, **kwargs)

    def way_round(self) -> str:
        if not str(self.blocker).startswith(ATTENTION):
            return ""
        return backends.way_round(self.vllm_config, loaded_attention(self), self._demands)

    def capture_model(self, *, profile_only: bool = False) -> int:
        """Recording here lets vLLM size the KV cache around our graphs too."""
        used = super().capture_model(profile_only=profile_only)
        if profile_only:  # The profile's KV cache is about to be thrown away.
            return used + self._estimate_round_bytes()
        free = torch.accelerator.get_memory_info()[0]
        self.zero_device.graph_manager = self.cudagraph_manager
        self.start_executor(self._graphs_blocker)
        torch.accelerator.empty_cache()
        return used + max(free - torch.accelerator.get_memory_info()[0], 0)

    def shutdown(self) -> None:
        self.zero_device.shutdown()
        super().shutdown()

    def _estimate_round_bytes(self) -> int:
        """Activations share the pool of vLLM's graphs, which hold no logits."""
        if config_blocker(self.vllm_config) is not None:
            return 0
        recorded = recorded_sizes(self.vllm_config, on_demand=False)
        recorded |= own_draft_sizes(self.vllm_config)
        groups = start_up_shapes(recorded, option_sets(self))
        graphs = sum(1 + len(group) for group in groups)
        tokens = max(sizes[-1] * (drafts + 1) for drafts, sizes in recorded.items())
        logits = tokens * self.vocab_size
        return logits * _BYTES_PER_LOGIT + graphs * _BYTES_PER_GRAPH


class ZeroCudaWorker(ZeroWorker):
    def make_model_runner(self) -> ZeroCudaRunner:
        install("cuda.flash_metadata")
        if self.model_config.use_mla:
            install("cuda.indexer_tail")
        device = CudaDevice(self.device, self.vllm_config, not is_zero_no_thread())
        device.use_dedicated_stream()  # Before the runner notes its main stream.
        return ZeroCudaRunner(self.vllm_config, device)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        times = super().compile_or_warm_up_model()
        if self.model_config.enforce_eager:  # vLLM skipped `capture_model`.
            self.model_runner.start_executor(graphs_blocker(self.vllm_config))
        self.model_runner.finish_start_up()
        return times
