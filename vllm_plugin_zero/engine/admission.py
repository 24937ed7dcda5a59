"""Orders bursts and prefills so that the device works while the host admits requests."""

import time
from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_plugin_zero.engine import core_loop, grammar_checks
from vllm_plugin_zero.engine.messages import get_plan
from vllm_plugin_zero.engine.overlap import Overlap, Queued
from vllm_plugin_zero.engine.pacing import RoundTimes, engine_switches, hides_host
from vllm_plugin_zero.engine.prefill_pacing import PrefillPacingScheduler

# A GPU prefills this many tokens in about the time of a round.
_SHORT_PREFILL = 256


class AdmissionScheduler(PrefillPacingScheduler):
    """Applies the decisions of `Overlap` to vLLM's scheduler. Inactive on the CPU."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.switches = engine_switches(self.vllm_config)
        self.overlap: Overlap | None = None
        if hides_host(self.vllm_config):
            self.overlap = Overlap(max(self.vllm_config.max_concurrent_batches - 1, 2))
            core_loop.install()
            grammar_checks.install()
        self.round_times = RoundTimes()
        # Until a burst has come back, the worker may be running plans as stock steps.
        self.worker_bursts = self._last_was_burst = False
        self.held_tokens = 0  # Of the prefill that the current step holds back.
        # In flight, with the time by which the device should have finished it.
        self._short_prefill: tuple[SchedulerOutput, float] | None = None

    def can_cover_prefill(self) -> bool:
        """Whether the running batch can burst while the host launches a prefill."""
        raise NotImplementedError

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        if (overlap := self.overlap) is None:
            return super().schedule(throttle_prefills)

        due = self._prefill_tokens_due()
        decoding = sum(not request.is_prefill_chunk for request in self.running)
        seconds = None
        if due and decoding and self.switches.burst_ms and self.can_cover_prefill():
            seconds = self.round_times.estimate(len(self.running), 0)
        held = (
            seconds is not None
            and decoding >= self._admissible()  # No crowd waits for the sake of a few.
            and overlap.holds_back(due, decoding, seconds)
        )
        self.held_tokens = due if held else 0
        if held:  # With requests left waiting, vLLM would ignore `throttle_prefills`.
            self.prefill_capacity_bound = False
        step = super().schedule(throttle_prefills or held)

        queued, size = Queued(held=held), len(step.num_scheduled_tokens)
        if (plan := get_plan(step)).rounds and self.worker_bursts:
            each = self.round_times.estimate(size, plan.drafts) or 0.0
            measured = each == self.round_times.measured(size, plan.drafts)
            queued = Queued(plan.rounds * each, measured, held=held)
        elif plan.prefill:
            covered = seconds is not None and overlap.covers(due, seconds)
            queued = Queued(prefill_tokens=max(due, 1), covered=covered)
            if not covered:
                self._note_prefill(step)
        overlap.launched(queued, due > 0, decoding > 0)
        return step

    def should_schedule(self) -> bool:
        # The engine plans a step before it hands out the last one's tokens. If a short
        # prefill took longer to launch than to run, its first token is ready now.
        if self._short_prefill and time.perf_counter() > self._short_prefill[1]:
            return False
        return self.has_room() and super().should_schedule()

    def has_room(self) -> bool:
        """Whether one more step may be in flight."""
        if self.overlap is None or self.overlap.has_room():
            return True
        return self._admissible() > 0 and self._takes_newcomer()

    def seconds_to_listen(self) -> float:
        """How long a new request could go ahead of the oldest step's output."""
        vacant = not self.waiting and len(self.running) < self.max_num_active_reqs
        if self.overlap and vacant and self._takes_newcomer():
            return self.overlap.oldest_seconds_left()
        return 0.0

    def _takes_newcomer(self) -> bool:
        if self.overlap is None or not self.switches.burst_ms:
            return False
        return self.overlap.takes_newcomer() and self.can_cover_prefill()

    def _prefill_tokens_due(self) -> int:
        """About how many tokens of prompts vLLM would schedule now."""
        tokens = sum(
            r.num_tokens - r.num_computed_tokens
            for r in self.running
            if r.is_prefill_chunk
        )
        if self.waiting:
            tokens += self._admissible() * self.waiting.peek_request().num_tokens
        return min(tokens, self.max_num_scheduled_tokens)

    def _admissible(self) -> int:
        """About how many waiting requests vLLM would admit now."""
        if not self.waiting:
            return 0
        fit = cdiv(self.max_num_scheduled_tokens, self.waiting.peek_request().num_tokens)
        return min(self.max_num_active_reqs - len(self.running), len(self.waiting), fit)

    def _note_prefill(self, step: SchedulerOutput) -> None:
        short = step.total_num_scheduled_tokens <= _SHORT_PREFILL
        if short and step.scheduled_new_reqs and self.switches.burst_ms:
            seconds = self.round_times.estimate(len(step.num_scheduled_tokens), 0)
            if seconds is not None:  # The prefill may be queued behind one more round.
                self._short_prefill = step, time.perf_counter() + 2 * seconds

    def take_oldest(self, step: SchedulerOutput, was_burst: bool) -> Queued:
        """Take the oldest step off the queue."""
        if self._short_prefill and self._short_prefill[0] is step:
            self._short_prefill = None
        queued = Queued(follows=() if self._last_was_burst else None)
        self._last_was_burst = was_burst
        return self.overlap.queue.popleft() if self.overlap else queued


def device_wait(queued: Queued, gap: float, round_seconds: float) -> float:
    """The part of the gap before a burst that the prefills in it do not explain."""
    if queued.follows is None:
        return 0.0
    rounds = sum(max(tokens / _SHORT_PREFILL, 1) for tokens in queued.follows)
    return max(gap - rounds * round_seconds, 0.0)
