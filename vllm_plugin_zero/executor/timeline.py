"""Places bursts on the host's clock, to tell whether the device waited for one."""

import math
import time
from typing import NamedTuple

from vllm_plugin_zero.executor.device import Timing

# A burst that started within this time of its launch found the device idle.
_AT_ONCE_SECONDS = 5e-4
# The device's clock and the host's differ by less than this factor.
_DRIFT = 1.001


class BurstTiming(NamedTuple):
    """In seconds."""

    busy: float = 0.0
    gap: float = 0.0  # Since the burst before.
    # The gap, if the device had to wait for this burst. Includes any stock steps in it.
    waited: float = 0.0


class Timeline:
    def __init__(self) -> None:
        self._last_end = math.inf  # In seconds of `time.perf_counter`.

    def place(self, launched: float, timing: Timing) -> BurstTiming:
        """For each burst in turn, as soon as it has ended."""
        # Three upper bounds on when the burst ended. The current time alone is too
        # late whenever this thread has waited for the GIL, as it does on a busy host.
        end = min(
            time.perf_counter(),
            self._last_end + _DRIFT * (timing.gap + timing.busy),
            timing.begun_by + timing.busy,
        )
        at_once = end - timing.busy - launched < _AT_ONCE_SECONDS
        is_first, self._last_end = self._last_end == math.inf, end
        waited = timing.gap if at_once and not is_first else 0.0
        return BurstTiming(timing.busy, timing.gap, waited)
