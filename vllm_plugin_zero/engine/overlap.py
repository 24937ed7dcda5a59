"""Keeps enough decoding queued on the device to cover the host's work for a prefill.

Launching a short prefill takes the host many times longer than running it takes the
device. So a busy server alternates, and each burst outlasts the host's next turn:

    host    | burst 1 | prefill A      | burst 2 | outputs | prefill B      | burst 3 |
    device    |        burst 1               | A |          burst 2               | B |
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.v1.engine.core import EngineCore

from vllm_plugin_zero.engine.pacing import HostTimes
from vllm_plugin_zero.hijack import apply_hijack

# The weight of one burst in the share of bursts that a prefill follows.
_SMOOTHING = 0.25
# Longer bursts delay first tokens, so a prefill's scatter gets less room than a burst's.
_PREFILL_DEVIATIONS = 2
# An idle device delays each running request, and a long burst only the new ones. So the
# share of a prefill's launch that is covered grows from this to all of it, at this batch.
_LEAST_COVER, _FULL_COVER_BATCH = 0.4, 32
# Holding a prefill back pays only if it needs this many times the burst just queued.
_WORTH_HOLDING = 1.25


class Queued(NamedTuple):
    """A step in flight. One that is neither a burst nor a prefill has only defaults."""

    burst_seconds: float = 0.0
    prefill_tokens: int = 0  # As estimated before it was scheduled.
    held: bool = False  # A burst for which a prefill was held back.
    covered: bool = False  # A prefill that is launched while a burst runs.
    # For a burst: the tokens of each prefill since the burst before, if the batch has
    # done nothing else.
    follows: tuple[int, ...] | None = None


class Overlap:
    def __init__(self, depth: int) -> None:
        """`depth` steps may be in flight, and one more around a covered prefill."""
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
        reason = "keep the queue's last place for the burst after a prefill"
        apply_hijack(
            EngineCore, "step_with_batch_queue", _step, mode="wrap", reason=reason
        )

    def has_room(self) -> bool:
        if len(self.queue) < self._depth:
            return True
        oldest_is_burst = self.queue[0].burst_seconds > 0
        return oldest_is_burst and (self._last.held or self._last.covered)

    def holds_back(self, tokens: int, batch_size: int, round_seconds: float) -> bool:
        """Whether a burst should go ahead of a prefill. Never twice in a row."""
        if self._stalled or self._last.held:
            return False
        if not self.prefill_times:  # A prefill's host time is measured between bursts.
            return self._last.prefill_tokens > 0
        queued = _WORTH_HOLDING * self._last.burst_seconds
        return self._cover(tokens, batch_size) > max(round_seconds, queued)

    def covers(self, tokens: int, round_seconds: float) -> bool:
        """Whether a prefill that is launched now would end soon after the last burst."""
        needed = self.prefill_times.mean(tokens)
        return self._last.burst_seconds > 0 and needed > round_seconds

    def seconds_to_hide(self, batch_size: int, held_tokens: int) -> float:
        """How long the next burst should last."""
        seconds = 0.0
        if held_tokens or self._prefill_share > 0.5:
            seconds = self._cover(held_tokens or self._latest_tokens, batch_size)
        if held_tokens and not self._last.prefill_tokens:
            # A lone arrival: any margin would only delay its first token.
            seconds = min(seconds, self.prefill_times.mean(held_tokens))
        return max(seconds, self.burst_times.to_hide(batch_size))

    def _cover(self, tokens: int, batch_size: int) -> float:
        """How much decoding should be queued while the host launches a prefill."""
        least = _LEAST_COVER * self.prefill_times.mean(tokens)
        weight = min(batch_size / _FULL_COVER_BATCH, 1)
        return least + weight * (self.prefill_times.to_hide(tokens) - least)

    def launched(self, step: Queued, prefill_was_due: bool, decoding: bool) -> None:
        """`decoding` says that some request was past its prefill before this step."""
        if step.burst_seconds:
            step, self._prefills = step._replace(follows=self._prefills), ()
            if not step.held or self._last.prefill_tokens:
                self._prefill_share *= 1 - _SMOOTHING
        elif step.prefill_tokens and decoding and self._prefills is not None:
            self._prefill_share += _SMOOTHING * (not self._prefills)
            self._prefills += (step.prefill_tokens,)
            self._latest_tokens = step.prefill_tokens
        else:
            self._prefills = None
        if not step.held:
            self._stalled = prefill_was_due and not step.prefill_tokens
        self.queue.append(step)
        self._last = step

    def observe(self, burst: Queued, batch_size: int, host_seconds: float) -> None:
        if burst.follows:
            seconds = host_seconds / len(burst.follows)
            self.prefill_times.observe(max(burst.follows), seconds)
        elif burst.follows is not None:
            self.burst_times.observe(batch_size, host_seconds)


def _step(original: Callable[..., Any], self: EngineCore) -> Any:
    """vLLM takes a step's output only if its queue is full. If the scheduler instead
    declines to go on, vLLM takes the output in a further call and then sleeps."""
    outputs, launched = original(self)
    overlap = getattr(self.scheduler, "overlap", None)
    if outputs is None and launched and overlap and not overlap.has_room():
        outputs, _ = original(self)
    return outputs, launched
