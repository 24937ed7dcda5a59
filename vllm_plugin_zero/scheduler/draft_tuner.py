"""Chooses how many drafts to verify, so that speculation never costs much."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from vllm_plugin_zero.executor.burst import Choice
from vllm_plugin_zero.scheduler.acceptance import Acceptance
from vllm_plugin_zero.scheduler.round_times import RoundTimes

# Drafts that cost at most this share of a round are taken: a copy may start any time.
_NEARLY_FREE = 0.02
# The share of decode time that may go to trying each choice that seems worse.
_PROBE_SHARE = 0.002
_MIN_BURSTS_BETWEEN_PROBES = 8
# A draft model has made only as many drafts as were last verified, so the first
# round of a probe cannot yet show what more of them would yield.
_PROBE_BURSTS = 2


class DraftTuner:
    """Picks the number with the most expected tokens per measured second."""

    def __init__(self, choices: list[int], times: RoundTimes, by_matches: bool) -> None:
        """`choices` are in descending order. A model's drafts come from no match."""
        self.choices, self._times = choices, times
        # By whether a grammar guides some request: its fixed text serves as drafts.
        self.acceptance = {
            guided: Acceptance(choices[0], by_matches and not guided)
            for guided in (False, True)
        }
        self._probe, self._probe_bursts_left, self._is_probing = 0, 0, False
        self._bursts_without = dict.fromkeys(choices, 0)  # Since each was last chosen.

    def choose(self, batch_size: int, most: int, guided: bool) -> int:
        """For a whole burst, with at most `most` drafts."""
        tokens = self.acceptance[guided].tokens
        # An unmeasured choice is taken at its best, and so gets tried if it may win.
        choices = self._up_to(most)
        bounds = (self._times.at_least(batch_size, drafts) for drafts in choices)
        # If fewer drafts seem to take longer, the machine was slower when they ran.
        times = dict(zip(choices, accumulate(bounds, min), strict=True))
        rates = {d: tokens[d] / time if time else math.inf for d, time in times.items()}
        affordable = times[max(rates, key=rates.__getitem__)] * (1 + _NEARLY_FREE)
        best = next(drafts for drafts, time in times.items() if time <= affordable)
        self._start_due_probe(rates, best)
        self._is_probing = self._probe_bursts_left > 0 and self._probe in rates
        self._probe_bursts_left -= self._probe_bursts_left > 0
        chosen = self._probe if self._is_probing else best
        for drafts in choices:
            self._bursts_without[drafts] += 1
        self._bursts_without[chosen] = 0
        return chosen

    def for_each_round(
        self, batch_size: int, most: int, guided: bool, budget: float
    ) -> Choice | int:
        """Or a number of drafts that must be timed first, or is due to be tried again."""
        choices, seconds = self._up_to(most)[::-1], []
        for drafts in choices:
            if (measured := self._times.measured(batch_size, drafts)) is None:
                return drafts
            seconds.append(measured)
        drafts = self.choose(batch_size, most, guided)
        if self._is_probing:
            return drafts
        rates = self.acceptance[guided].by_match()[:, choices] / np.array(seconds)
        return Choice(choices, seconds, rates, budget)

    def _up_to(self, most: int) -> Sequence[int]:
        return [drafts for drafts in self.choices if drafts <= most]

    def _start_due_probe(self, rates: dict[int, float], best: int) -> None:
        """Try another choice again once enough bursts have paid for its loss."""
        if self._probe_bursts_left or rates[best] == math.inf:
            return
        for drafts, rate in rates.items():
            loss = _PROBE_BURSTS * (rates[best] / rate - 1)
            due = max(loss / _PROBE_SHARE, _MIN_BURSTS_BETWEEN_PROBES)
            if self._bursts_without[drafts] > due and drafts != best:
                self._probe, self._probe_bursts_left = drafts, _PROBE_BURSTS
