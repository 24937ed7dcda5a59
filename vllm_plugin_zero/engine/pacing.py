"""Chooses a burst's length from measured round times."""

from vllm_plugin_zero.config import Switches

# The weight of a new measurement.
_SMOOTHING = 0.25
# After this many measurements in a row, an estimate has caught up with its rounds.
_SETTLED = 6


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

    def __bool__(self) -> bool:
        return bool(self._seconds)

    def observe(self, batch_size: int, drafts: int, seconds: float) -> None:
        size = size_class(batch_size)
        known = self._seconds.get((size, drafts), seconds)
        # Interruptions only ever add time, so a fast round is the better evidence.
        weight = _SMOOTHING if seconds > known else 2 * _SMOOTHING
        updated = known + weight * (min(seconds, 2 * known) - known)

        latest, streak = self._streaks.get(size, (drafts, 0))
        self._streaks[size] = drafts, (streak + 1 if latest == drafts else 1)
        if latest == drafts and streak >= _SETTLED and known:
            # The load or the context has changed, for the lengths not in use too.
            for key in self._seconds:
                if key[0] == size:
                    self._seconds[key] *= updated / known
        self._seconds[size, drafts] = updated

    def measured(self, batch_size: int, drafts: int) -> float | None:
        return self._seconds.get((size_class(batch_size), drafts))

    def estimate(self, batch_size: int, drafts: int) -> float | None:
        """The measured time, or a cautious guess from another batch size."""
        if (seconds := self.measured(batch_size, drafts)) is not None:
            return seconds
        return min(
            (
                seconds * max(batch_size / size, 1)
                for (size, measured_drafts), seconds in self._seconds.items()
                if measured_drafts >= drafts
            ),
            default=None,
        )


def rounds_in_budget(switches: Switches, round_seconds: float | None) -> int:
    if not switches.burst_ms:
        return switches.max_rounds
    if not round_seconds:
        return 1
    return int(min(max(switches.burst_ms / 1e3 / round_seconds, 1), switches.max_rounds))
