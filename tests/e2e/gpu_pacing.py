"""A GPU's default pacing, on either device."""

from vllm.platforms import current_platform

from vllm_plugin_zero.scheduler.pacing import GapPacer
from vllm_plugin_zero.scheduler.scheduler import ZeroScheduler


class GapScheduler(ZeroScheduler):
    def make_pacer(self):
        return GapPacer(self.vllm_config, self)


SCHEDULER = f"{__name__}.GapScheduler"
if current_platform.is_cuda():
    ENV, OPTIONS = {"VLLM_ZERO_BURST_MS": ""}, {}
else:
    ENV = {"VLLM_ZERO_BURST_MS": "250", "VLLM_ZERO_MAX_ROUNDS": "64"}
    OPTIONS = {"scheduler_cls": SCHEDULER}
