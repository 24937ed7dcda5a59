"""Places bursts on the host's clock, to tell how early or late each was launched."""

import math
import time
from typing import NamedTuple

from vllm_plugin_zero.executor.device import Timing

# A burst that started within this time of its launch found the device idle.
_AT_ONCE_SECONDS = 5e-4
# More than the two clocks drift apart.
_DRIFT = 1.001


class BurstTiming(NamedTuple):
    """In seconds."""

    busy: float = 0.0
    # Since the burst before, if the device then had to wait for this one. Includes the
    # time of any stock steps in between.
    waited: float = 0.0
    # How long the burst before would have had to last, for this one to be just in time.
    # Negative if the stock steps in between would have been more than enough.
    host: float | None = None
    end: float = 0.0  # In seconds of `time.perf_counter`.


class Timeline:
    def __init__(self) -> None:
        self._last_end = math.inf  # In seconds of `time.perf_counter`.
        self._last_busy: float | None = None

    def place(self, launched: float, timing: Timing) -> BurstTiming:
        """For each burst in turn, as soon as it has ended."""
        # Each is an upper bound. While the host sets the pace, the caller always waits
        # for the GIL, so the first alone would make a late launch look early.
        end = min(
            time.perf_counter(),
            self._last_end + _DRIFT * (timing.gap + timing.busy),
            timing.begun_by + timing.busy,
        )
        queued = end - timing.busy - launched
        before, self._last_busy, self._last_end = self._last_busy, timing.busy, end
        if before is None:
            return BurstTiming(timing.busy, end=end)
        waited = timing.gap if queued < _AT_ONCE_SECONDS else 0.0
        return BurstTiming(timing.busy, waited, before + waited - queued, end)
