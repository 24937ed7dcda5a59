"""What the check does inside a worker, as a worker extension."""

from dataclasses import replace
from itertools import cycle
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from vllm_plugin_zero.scheduler.scheduler import ZeroScheduler


class EveryWidth(ZeroScheduler):
    """Its bursts take turns with each number of default drafts."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        planner: Any = self.planner
        turns = cycle(planner.tuner.choices)
        planner.limits = replace(planner.limits, always_widest=0, round_by_round=0)
        planner.tuner.choose = lambda size, most, guided: min(next(turns), most)


class Probe:
    get_model: Any
    model_runner: Any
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

    def watch_rounds(self) -> None:
        self._records: list[Any] = []
        self.model_runner.ledger.add = self._records.append

    def round_seconds(self) -> list[tuple[int, int, float]]:
        """For each burst since `watch_rounds`: its requests, drafts and time a round."""
        bursts = filter(None, (record().rounds for record in self._records))
        return [
            (len(burst.members), drafts, seconds / rounds)
            for burst in bursts
            for drafts, rounds, seconds in burst.spans
        ]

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
