"""A GPU's default pacing, on either device."""

from vllm.platforms import current_platform

from tests import mock_gpu
from vllm_plugin_zero.scheduler.pacing import GapPacer
from vllm_plugin_zero.scheduler.scheduler import ZeroScheduler


class SlowHostPacer(GapPacer):
    """No device here waits for its host as a GPU does, so assume a turn of 4 rounds."""

    def timed_limits(self, step, round_seconds, leads):
        self.lengths[leads] = max(self.lengths[leads], 4 * round_seconds)
        self._rest = min(self._rest, 1)
        return super().timed_limits(step, round_seconds, leads)


class GapScheduler(ZeroScheduler):
    def make_pacer(self):
        return SlowHostPacer(self.vllm_config, self)


SCHEDULER = f"{__name__}.GapScheduler"
if current_platform.is_cuda() and not mock_gpu.is_active():
    ENV, OPTIONS = {"VLLM_ZERO_BURST_MS": ""}, {}
else:
    ENV = {"VLLM_ZERO_BURST_MS": "250", "VLLM_ZERO_MAX_ROUNDS": "64"}
    OPTIONS = {"scheduler_cls": SCHEDULER}
