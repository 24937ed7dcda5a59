"""Chooses a burst's length from measured host and round times."""

import math
import os
from dataclasses import replace

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_plugin_zero.config import Switches

# The weight of a new measurement.
_SMOOTHING = 0.25
# After this many measurements in a row, an estimate has caught up with its rounds.
_SETTLED = 6
# A batch size's times are out of date once other sizes have had this many measurements.
_STALE = 200
# The host's time is scattered, so it is averaged for longer than a round's.
_HOST_SMOOTHING = 0.125
# A burst outlasts the host's mean time by this share, and this many mean deviations.
_HOST_MARGIN, _HOST_DEVIATIONS = 0.1, 4
# One measurement counts as at most this much above twice the mean.
_HOST_JUMP_SECONDS = 2e-3
# The default budget where bursts are only as long as the host needs. A burst that is
# shorter than that delays a request just as much, and leaves the device idle.
_HIDING_BURST_MS = 100.0
# The default for the most rounds there, which only a large batch or short rounds need.
_HIDING_ROUNDS = 64
# The default where the host's work for a burst, about 2 ms, takes the cores from it.
# Whole rounds fill at least half of it, which keeps that work under a tenth.
_SHARED_BURST_MS = 40.0


def steps_block_host() -> bool:
    """A platform's trait: whether the engine's own thread computes a stock step."""
    return getattr(type(current_platform), "steps_block_host", False)


def hides_host(config: VllmConfig) -> bool:
    """Whether the host's work for one burst can pass while the device runs another."""
    return (
        not steps_block_host()
        and config.scheduler_config.async_scheduling
        and config.parallel_config.pipeline_parallel_size == 1
    )


def engine_switches(config: VllmConfig) -> Switches:
    """The switches, with the limits that apply to this engine."""
    switches = Switches.from_env()
    if config.parallel_config.distributed_executor_backend == "external_launcher":
        # Each rank has its own scheduler, so no clock may decide.
        return replace(switches, burst_ms=0)
    hiding = hides_host(config)
    if not _is_set("VLLM_ZERO_BURST_MS") and (hiding or steps_block_host()):
        budget = _HIDING_BURST_MS if hiding else _SHARED_BURST_MS
        switches = replace(switches, burst_ms=budget)
    if not _is_set("VLLM_ZERO_MAX_ROUNDS") and hiding and switches.burst_ms:
        switches = replace(switches, max_rounds=_HIDING_ROUNDS)
    return switches


def _is_set(variable: str) -> bool:
    return bool(os.environ.get(variable, "").strip())


def guided_burst_seconds(config: VllmConfig) -> float:
    """How long a worker lets a burst with a grammar run, whatever was planned."""
    # Ranks would end at different rounds, and a hybrid model's states are cached by
    # the planned position.
    if config.parallel_config.world_size > 1 or config.model_config.is_hybrid:
        return math.inf
    return engine_switches(config).burst_ms / 1e3 or math.inf


def size_class(batch_size: int) -> int:
    """Batches within about a quarter of each other share their measurements."""
    dropped = max(batch_size.bit_length() - 3, 0)
    return batch_size >> dropped << dropped


class RoundTimes:
    """Seconds for one round, by batch size and speculation length."""

    def __init__(self) -> None:
        self._seconds: dict[tuple[int, int], float] = {}
        # For each size class: the latest speculation length, and how often in a row.
        self._streaks: dict[int, tuple[int, int]] = {}
        self._count = 0
        self._counted_at: dict[int, int] = {}  # By size class.

    def __bool__(self) -> bool:
        return bool(self._seconds)

    def observe(self, batch_size: int, drafts: int, seconds: float) -> None:
        size = size_class(batch_size)
        known = self._seconds.get((size, drafts), seconds)
        # Interruptions only ever add time, so a fast round is the better evidence.
        weight = _SMOOTHING if seconds > known else 2 * _SMOOTHING
        updated = known + weight * (min(seconds, 2 * known) - known)
        if stale := self._is_stale(size):
            updated = seconds
        self._counted_at[size] = self._count = self._count + 1

        latest, streak = self._streaks.get(size, (drafts, 0))
        self._streaks[size] = drafts, (streak + 1 if latest == drafts else 1)
        if known and (stale or (latest == drafts and streak >= _SETTLED)):
            # The load or the context has changed, for the lengths not in use too.
            for key in self._seconds:
                if key[0] == size:
                    self._seconds[key] *= updated / known
        self._seconds[size, drafts] = updated

    def measured(self, batch_size: int, drafts: int) -> float | None:
        return self._seconds.get((size_class(batch_size), drafts))

    def estimate(self, batch_size: int, drafts: int) -> float | None:
        """A recent measurement, or a cautious guess from another batch size."""
        seconds = self.measured(batch_size, drafts)
        if seconds is not None and not self._is_stale(size_class(batch_size)):
            return seconds
        return min(
            (
                seconds * max(batch_size / size, 1)
                for (size, measured_drafts), seconds in self._seconds.items()
                if measured_drafts >= drafts and not self._is_stale(size)
            ),
            default=seconds,
        )

    def _is_stale(self, size: int) -> bool:
        return self._count - self._counted_at.get(size, self._count) > _STALE


class HostTimes:
    """How long a burst should last, for the host to have queued the next in time."""

    def __init__(self, deviations: float = _HOST_DEVIATIONS) -> None:
        self._deviations = deviations
        # Mean and mean deviation in seconds, for sizes within a factor of two.
        self._times: dict[int, tuple[float, float]] = {}

    def __bool__(self) -> bool:
        return bool(self._times)

    def observe(self, size: int, seconds: float) -> None:
        mean, deviation = self._nearest(size) or (seconds, 0.0)
        # One long pause, such as a garbage collection, says little about the next step.
        error = min(seconds - mean, most := mean + _HOST_JUMP_SECONDS)
        # Half of the deviations lie above the mean. A drop must not lengthen bursts.
        spread = min(2 * max(error, 0), most)
        self._times[size.bit_length()] = (
            mean + _HOST_SMOOTHING * error,
            deviation + _HOST_SMOOTHING * (spread - deviation),
        )

    def mean(self, size: int) -> float:
        return (self._nearest(size) or (0.0, 0.0))[0]

    def to_hide(self, size: int) -> float:
        mean, deviation = self._nearest(size) or (0.0, 0.0)
        return (1 + _HOST_MARGIN) * mean + self._deviations * deviation

    def _nearest(self, size: int) -> tuple[float, float] | None:
        """A new size starts from the next smaller one that has been timed."""
        classes = range(size.bit_length(), 0, -1)
        return next(filter(None, map(self._times.get, classes)), None)


def round_limits(
    switches: Switches, round_seconds: float | None, host_seconds: float | None
) -> dict[str, int]:
    """Bounds on a burst's rounds, each under the name that the statistics give it."""
    limits = {"VLLM_ZERO_MAX_ROUNDS": switches.max_rounds}
    if not switches.burst_ms:
        return limits
    if not round_seconds:
        return {"first measurement": 1}
    if host_seconds is not None:
        limits["host is hidden"] = max(math.ceil(host_seconds / round_seconds), 1)
    fitting = int(switches.burst_ms / 1e3 / round_seconds)
    return limits | {"VLLM_ZERO_BURST_MS": max(fitting, 1)}
