"""What the check does inside a worker, as a worker extension."""

from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


class Probe:
    get_model: Any
    vllm_config: Any

    def randomise_weights(self) -> None:
        """vLLM's dummy weights are so small that the context hardly changes a token."""
        with torch.inference_mode():
            for index, weight in enumerate(self.get_model().parameters()):
                if weight.dim() == 1:
                    weight.fill_(1)
                else:
                    seeded = torch.Generator(weight.device).manual_seed(index)
                    weight.normal_(0, weight.shape[-1] ** -0.5, generator=seeded)

    def kv_cache_tokens(self) -> int:
        cache = self.vllm_config.cache_config
        return cache.num_gpu_blocks * cache.block_size

    def start_kernel_profile(self) -> None:
        cuda = [ProfilerActivity.CUDA] * torch.cuda.is_available()
        self._kernel_profile = profile(activities=[ProfilerActivity.CPU, *cuda])
        self._kernel_profile.start()

    def stop_kernel_profile(self) -> list[tuple[str, int, float]]:
        """Each kernel's name, launches and microseconds, the longest first."""
        self._kernel_profile.stop()
        kernels = [
            (event.key, event.count, event.device_time_total)
            for event in self._kernel_profile.key_averages()
            if event.device_type == torch.autograd.DeviceType.CUDA
        ]
        return sorted(kernels, key=lambda kernel: -kernel[2])
