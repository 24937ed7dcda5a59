"""The CUDA worker, which records its rounds along with vLLM's own graphs."""

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_plugin_zero.cuda.device import CudaDevice
from vllm_plugin_zero.engine.runner import ZeroModelRunner
from vllm_plugin_zero.engine.worker import ZeroWorker
from vllm_plugin_zero.executor import zero_overhead_stream


class ZeroCudaRunner(ZeroModelRunner):
    zero_device: CudaDevice

    def capture_model(self, *, profile_only: bool = False) -> int:
        """Recording here lets vLLM size the KV cache around our graphs too."""
        used = super().capture_model(profile_only=profile_only)
        if profile_only:  # That KV cache is about to be thrown away.
            return used
        free = torch.accelerator.get_memory_info()[0]
        self.zero_device.graph_manager = self.cudagraph_manager
        full = self.compilation_config.cudagraph_mode.decode_mode() == CUDAGraphMode.FULL
        self.start_executor(None if full else "full CUDA graphs are off")
        torch.accelerator.empty_cache()
        return used + max(free - torch.accelerator.get_memory_info()[0], 0)


class ZeroCudaWorker(ZeroWorker):
    def _make_model_runner(self) -> ZeroCudaRunner:
        # vLLM orders its output copies and KV block reuse by the stream that is
        # current from here on, so bursts on any other would race with them.
        stream = zero_overhead_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        torch.cuda.set_stream(stream)
        return ZeroCudaRunner(self.vllm_config, CudaDevice(self.device, self.vllm_config))

    def compile_or_warm_up_model(self) -> CompilationTimes:
        times = super().compile_or_warm_up_model()
        if self.model_config.enforce_eager:  # vLLM skipped `capture_model`.
            self.model_runner.start_executor()
        self.model_runner.finish_start_up()
        return times
