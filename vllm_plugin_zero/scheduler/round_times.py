"""Measured times of a round.

A machine's speed drifts by more than a few drafts cost. So a Kalman filter over the
times' logarithms tells a change in all of a batch size's times from a change in one.
"""

from collections import defaultdict

# Variances of a time's logarithm: of a measurement, and of the first, with cold caches.
_NOISE, _FIRST_NOISE = 0.08**2, 0.2**2
# Those of the change from one measurement to the next: in all times alike, and in one.
_DRIFT, _OWN_DRIFT = 0.04**2, 0.004**2
_UNKNOWN = 1e3
# A round that takes longer than this multiple of its estimate was interrupted.
_SLOWEST = 2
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
        # By size class, and then twice by speculation length.
        self._covariances: dict[int, dict[int, dict[int, float]]] = defaultdict(dict)
        self._count = 0
        self._counted_at: dict[int, int] = {}  # By size class.

    def observe(self, batch_size: int, drafts: int, seconds: float) -> None:
        size, seconds = size_class(batch_size), max(seconds, 1e-9)
        stale, covariance = self._is_stale(size), self._covariances[size]
        self._counted_at[size] = self._count = self._count + 1
        for length, row in covariance.items():
            row[length] += _OWN_DRIFT
            for other in covariance:
                row[other] += _UNKNOWN if stale else _DRIFT
        if drafts not in covariance:
            self._seconds[size, drafts] = seconds
            covariance[drafts] = defaultdict(float, {drafts: _FIRST_NOISE})
            return
        ratio = seconds / self._seconds[size, drafts]
        ratio = ratio if stale else min(ratio, _SLOWEST)
        shared = dict(covariance[drafts])
        for length, row in covariance.items():
            gain = shared[length] / (shared[drafts] + _NOISE)
            self._seconds[size, length] *= ratio**gain
            for other in row:
                row[other] -= gain * shared[other]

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
