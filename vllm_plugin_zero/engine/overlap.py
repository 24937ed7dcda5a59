"""Keeps enough decoding queued on the device to cover the host's work for a prefill.

Launching a short prefill takes the host many times longer than running it takes the
device. So a busy server alternates, and each burst outlasts the host's next turn:

    host    | burst 1 | prefill A      | burst 2 | outputs | prefill B      | burst 3 |
    device    |        burst 1               | A |          burst 2               | B |
"""

import time
from collections import deque
from typing import NamedTuple

from vllm_plugin_zero.engine.pacing import HostTimes
from vllm_plugin_zero.executor.timeline import BurstTiming

# The weight of one burst in the share of bursts that a prefill follows.
_SMOOTHING = 0.25
# Above this share, each burst is made long enough for a prefill that has yet to come.
_MOSTLY = 0.5
# A burst takes at least this share of the time that its last rounds took.
_SURELY = 0.9
# Longer bursts delay first tokens, so a prefill's scatter gets less room than a burst's.
_PREFILL_DEVIATIONS = 2
# An idle device delays each running request, and a long burst only the new ones. So the
# share of a prefill's launch that is covered grows from this to all of it, at this batch.
_LEAST_COVER, _FULL_COVER_BATCH = 0.4, 16
# A large batch that few requests join has long answers, and each stall delays them all.
# So its bursts get spare time, which at this size is as much as the host needs again.
_UNHURRIED_BATCH = 256
# Holding a prefill back pays only if it needs this many times the burst just queued.
_WORTH_HOLDING = 1.25


class Queued(NamedTuple):
    """A step in flight. One that is neither a burst nor a prefill has only defaults."""

    burst_seconds: float = 0.0
    measured: bool = False  # Whether `burst_seconds` is more than a cautious guess.
    prefill_tokens: int = 0  # As estimated before it was scheduled.
    held: bool = False  # A burst for which a prefill was held back.
    covered: bool = False  # A prefill that is launched while a burst runs.
    # For a burst: the tokens of each prefill since the burst before, if the batch has
    # done nothing else.
    follows: tuple[int, ...] | None = None
    # From the scheduling of the first of those prefills to the start of that burst.
    head_start: float = 0.0
    launched: float = 0.0  # In seconds of `time.perf_counter`.


class Overlap:
    def __init__(self, depth: int) -> None:
        """`depth` steps may be in flight, and one more around a prefill."""
        self._depth = depth
        self.queue: deque[Queued] = deque()
        self._last = Queued()
        # How long a burst must last: by batch size if the next step is a burst too, and
        # by tokens if it is a prefill. The prefill's own time on the device is deducted.
        self.burst_times = HostTimes()
        self.prefill_times = HostTimes(_PREFILL_DEVIATIONS)
        self._prefills: tuple[int, ...] | None = None
        self._latest_tokens, self._prefill_share = 0, 0.0
        # Whether vLLM left the waiting requests where they are, as for lack of blocks.
        self._stalled = False
        self._head_start = 0.0
        self._last_end = 0.0  # Of the last burst that has come back.

    def has_room(self) -> bool:
        if len(self.queue) < self._depth:
            return True
        oldest_is_burst = self.queue[0].burst_seconds > 0
        return oldest_is_burst and (self._last.held or self._last.covered)

    def takes_newcomer(self) -> bool:
        """Whether a prefill may have the queue's last place before the oldest burst ends.

        Not while most bursts are followed by a prefill: each then admits a whole group.
        """
        only_bursts = all(step.burst_seconds for step in self.queue)
        quiet = not self._stalled and self._prefills_are_rare()
        return quiet and only_bursts and len(self.queue) == self._depth

    def _prefills_are_rare(self) -> bool:
        return self._prefill_share <= _MOSTLY

    def oldest_seconds_left(self) -> float:
        """At least this long, the oldest step still runs."""
        oldest = self.queue[0]
        begun = max(self._last_end, oldest.launched)
        seconds = _SURELY * oldest.burst_seconds if oldest.measured else 0.0
        return max(begun + seconds - time.perf_counter(), 0.0)

    def holds_back(self, tokens: int, batch_size: int, round_seconds: float) -> bool:
        """Whether a burst should go ahead of a prefill. Never twice in a row."""
        if self._stalled or self._last.held:
            return False
        if not self.prefill_times:  # A prefill's host time is measured between bursts.
            return self._last.prefill_tokens > 0
        queued = _WORTH_HOLDING * (self._last.burst_seconds + self._seconds_ahead())
        return self._cover(tokens, batch_size) > max(round_seconds, queued)

    def _seconds_ahead(self) -> float:
        """The decoding that is left before the last step in flight begins."""
        return self.oldest_seconds_left() if len(self.queue) > 1 else 0.0

    def covers(self, tokens: int, round_seconds: float) -> bool:
        """Whether a prefill that is launched now would end soon after the last burst."""
        needed = self.prefill_times.mean(tokens)
        early = len(self.queue) >= self._depth
        return self._last.burst_seconds > 0 and (early or needed > round_seconds)

    def seconds_to_hide(self, batch_size: int, held_tokens: int) -> float:
        """How long the next burst should last."""
        least = self.burst_times.to_hide(batch_size)
        if not held_tokens and self._prefills_are_rare():
            spare = min(batch_size / _UNHURRIED_BATCH, 1)
            return least + spare * self.burst_times.mean(batch_size)
        seconds = self._cover(held_tokens or self._latest_tokens, batch_size)
        if held_tokens and self._last.burst_seconds:
            # The last burst covers the prefill too. If it is running already, launching
            # this one uses up some of it.
            spent = self.burst_times.mean(batch_size) * (len(self.queue) < self._depth)
            seconds -= max(self._last.burst_seconds - spent, 0.0)
        return max(seconds, least)

    def _cover(self, tokens: int, batch_size: int) -> float:
        """How much decoding should be queued while the host launches a prefill."""
        least = _LEAST_COVER * self.prefill_times.mean(tokens)
        weight = min(batch_size / _FULL_COVER_BATCH, 1) ** 2
        return least + weight * (self.prefill_times.to_hide(tokens) - least)

    def launched(self, step: Queued, prefill_was_due: bool, decoding: bool) -> None:
        """`decoding` says that some request was past its prefill before this step."""
        if step.burst_seconds:
            step = step._replace(follows=self._prefills, head_start=self._head_start)
            self._prefills = ()
            if not step.held or self._last.prefill_tokens:
                self._prefill_share *= 1 - _SMOOTHING
        elif step.prefill_tokens and decoding and self._prefills is not None:
            if not self._prefills:
                self._prefill_share += _SMOOTHING
                self._head_start = self._seconds_ahead()
            self._prefills += (step.prefill_tokens,)
            self._latest_tokens = step.prefill_tokens
        else:
            self._prefills = None
        if not step.held:
            self._stalled = prefill_was_due and not step.prefill_tokens
        self._last = step._replace(launched=time.perf_counter())
        self.queue.append(self._last)

    def observe(
        self, burst: Queued, batch_size: int, timing: BurstTiming, round_seconds: float
    ) -> None:
        self._last_end = min(timing.end, time.perf_counter())  # Hosts' clocks may differ.
        if timing.host is None or burst.follows is None:
            return
        if not (prefills := len(burst.follows)):
            self.burst_times.observe(batch_size, max(timing.host, 0.0))
            return
        if prefills > 1 and not timing.waited:
            # The queue was full, so the host waited for the burst before. Counting that
            # as its work would make each burst longer than the last.
            return
        # The device did not wait while it ran a prefill, which takes a round at least.
        seconds = timing.host - min(timing.waited, prefills * round_seconds)
        seconds = max(burst.head_start + seconds, 0.0) / prefills
        self.prefill_times.observe(max(burst.follows), seconds)
