"""Chooses how many drafts to verify, so that speculation never costs much."""

import numpy as np

from vllm_plugin_zero.executor.buffers import ACCEPTED, DRAFTED
from vllm_plugin_zero.scheduler.round_times import RoundTimes

# Acceptance is averaged over about this many rounds.
_MEMORY_ROUNDS = 24
# The share of decode time that may go to trying the choices that seem worse.
_PROBE_SHARE = 0.015
_MIN_BURSTS_BETWEEN_PROBES = 8
# A draft model has made only as many drafts as were last verified, so the first
# round of a probe cannot yet show what more of them would yield.
_PROBE_BURSTS = 2


class DraftTuner:
    """Picks the length with the most expected tokens per measured second."""

    def __init__(self, choices: list[int], times: RoundTimes) -> None:
        """`choices` are in descending order."""
        self.choices, num_drafts = choices, choices[0]
        self._times = times
        # For each position: how often it was reached, and then accepted.
        self._reached = np.ones(num_drafts)
        self._accepted = np.full(num_drafts, 0.5)
        self._yields = self._estimate_yields()
        self._probe, self._probe_bursts_left = num_drafts, 0
        self._bursts_since_probe = 0

    def expected_tokens(self, drafts: int) -> float:
        """The tokens that a row gains in a round that verifies `drafts`."""
        return self._yields[drafts]

    def choose(self, batch_size: int) -> int:
        if self._probe_bursts_left:
            return self._probe
        rates = self._rates(batch_size)
        untried = [drafts for drafts in self.choices if drafts not in rates]
        return untried[0] if untried else max(rates, key=rates.__getitem__)

    def launched(self, batch_size: int, drafts: int) -> None:
        """Note a burst, and start a probe once enough of them have paid for it."""
        if self._probe_bursts_left:
            self._probe_bursts_left -= 1
            return
        self._bursts_since_probe += 1
        rates = self._rates(batch_size)
        others = [choice for choice in rates if choice != drafts]
        if drafts not in rates or not others:
            return
        # The other draft counts are probed in turn, from the highest down.
        probe = next((choice for choice in others if choice < self._probe), others[0])
        slowdown = rates[drafts] / rates[probe] - 1
        due = max(_PROBE_BURSTS * slowdown / _PROBE_SHARE, _MIN_BURSTS_BETWEEN_PROBES)
        if self._bursts_since_probe >= due:
            self._probe, self._probe_bursts_left = probe, _PROBE_BURSTS
            self._bursts_since_probe = 0

    def observe(self, log: np.ndarray) -> None:
        """Learn from a burst's [requests, rounds, counts] log."""
        accepted, drafted = (log[..., c].reshape(-1, 1) for c in (ACCEPTED, DRAFTED))
        position = np.arange(len(self._reached))
        reached = ((accepted >= position) & (drafted > position)).sum(axis=0)
        # Decay a position's counts only by the rounds that reached it.
        kept = (1 - 1 / _MEMORY_ROUNDS) ** (reached / len(log))
        self._reached = self._reached * kept + reached
        self._accepted = self._accepted * kept + (accepted > position).sum(axis=0)
        self._yields = self._estimate_yields()

    def _estimate_yields(self) -> list[float]:
        survival = np.cumprod(self._accepted / self._reached)
        return np.cumsum([1.0, *survival]).tolist()

    def _rates(self, batch_size: int) -> dict[int, float]:
        return {
            drafts: self._yields[drafts] / seconds
            for drafts in self.choices
            if (seconds := self._times.measured(batch_size, drafts))
        }
