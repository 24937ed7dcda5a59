"""The plugin's counters. A step only adds to them, and readers take what is new."""

from collections import defaultdict

# By a series' name, followed by ":" and the value of its label if it has one.
Counts = dict[str, float]


class Reader:
    """Safe on another thread than the one that counts."""

    def __init__(self, totals: defaultdict[str, float]) -> None:
        self._totals, self._seen = totals, Counts()

    def news(self) -> Counts:
        before, self._seen = self._seen, self._totals.copy()
        gains = ((name, n - before.get(name, 0)) for name, n in self._seen.items())
        return {name: gain for name, gain in gains if gain}
