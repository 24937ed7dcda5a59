"""Measured times of a round."""

# The weight of a new measurement.
_SMOOTHING = 0.25
# After this many measurements in a row, an estimate has caught up with its rounds.
_SETTLED = 6
# A batch size's times are out of date once other sizes have had this many measurements.
_STALE = 200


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

    def at_least(self, batch_size: int, drafts: int) -> float:
        """A measurement, or a lower bound: fewer drafts take no longer, and a batch takes
        no longer for each of its requests than a smaller one."""
        own = size_class(batch_size)
        bounds = (
            seconds * min(own / size, 1)
            for (size, fewer), seconds in self._seconds.items()
            if fewer <= drafts and (size == own or not self._is_stale(size))
        )
        return self.measured(batch_size, drafts) or max(bounds, default=0.0)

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

    def shortest(self) -> float:
        """Of any batch size, or 0 before the first measurement."""
        return min(self._seconds.values(), default=0.0)

    def _is_stale(self, size: int) -> bool:
        return self._count - self._counted_at.get(size, self._count) > _STALE
