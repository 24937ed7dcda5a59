"""Turns vLLM's decode steps into bursts."""

import math
from functools import cache
from typing import Any

from vllm.sampling_params import SamplingParams, SamplingType
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.engine import booking
from vllm_plugin_zero.engine.admission import AdmissionScheduler, device_wait
from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.draft_tuner import DraftTuner
from vllm_plugin_zero.engine.eligibility import config_blocker
from vllm_plugin_zero.engine.lookahead import reserve_rounds
from vllm_plugin_zero.engine.messages import (
    BurstOutput,
    StepPlan,
    get_notes,
    get_plan,
    set_plan,
)
from vllm_plugin_zero.engine.overlap import Queued
from vllm_plugin_zero.engine.pacing import round_limits
from vllm_plugin_zero.engine.reporting import StepReporter
from vllm_plugin_zero.stages import matchers
from vllm_plugin_zero.stages.matchers import Reasoning

# While the engine's thread works, the thread that makes a grammar's masks may wait for
# the GIL. So such bursts are this many times as long as it takes to hide the host.
_GUIDED_LENGTH = 4


class ZeroScheduler(AdmissionScheduler):
    """vLLM schedules one token for each request; we add the burst's other rounds."""

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "ZeroScheduler":
        is_async = vllm_config.scheduler_config.async_scheduling
        chosen: type = cls
        return super().__new__(_async_twin(chosen) if is_async else chosen)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # The stages import vLLM's worker code, for which a CPU worker must prepare first.
        from vllm_plugin_zero.stages import allowlist

        super().__init__(*args, **kwargs)
        self._request_blocker = allowlist.request_blocker
        allowlist.unclaimed_fields(SamplingParams)  # Any warning belongs to start-up.
        matchers.SCHEDULER_MANAGERS[id(self.vllm_config)] = self.structured_output_manager
        self._sizes = batch_sizes(self.vllm_config)
        self.tuner = DraftTuner([*self._sizes], self.round_times)
        # Each rank has its own scheduler there, so no clock may decide.
        launched = (
            self.parallel_config.distributed_executor_backend == "external_launcher"
        )
        if launched or self.dynamic_sd_lookup:
            del self.tuner.choices[1:]
        self.blocker = config_blocker(self.vllm_config)
        self._stock_only: dict[str, str] = {}  # Request id -> reason.
        self._seeded: set[str] = set()
        # Each structured request's state on arrival: a worker follows from token one.
        self._reasoning: dict[str, Reasoning] = {}
        # Admitted, but not yet to be decoded: a worker is compiling their grammar.
        self._preparing: set[str] = set()
        self._reporter = StepReporter(self, self.blocker)

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if self.blocker or request.request_id not in self.requests:
            return
        if reason := self._request_blocker(request, self.vllm_config):
            self._stock_only[request.request_id] = reason
        if request.sampling_params.sampling_type == SamplingType.RANDOM_SEED:
            self._seeded.add(request.request_id)
        if (structure := request.structured_output_request) is not None:
            self._reasoning[request.request_id] = Reasoning(
                structure.reasoning_ended, structure.reasoning_parser_kwargs
            )

    def forget_request(self, request_id: str) -> None:
        self._stock_only.pop(request_id, None)
        self._seeded.discard(request_id)
        self._reasoning.pop(request_id, None)
        self._preparing.discard(request_id)

    def before_handover(self, request: Request) -> None:
        if self.worker_bursts:
            booking.withdraw(request)

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        for request_id in self._preparing if self.worker_bursts else ():
            if not (request := self.requests[request_id]).is_prefill_chunk:
                # vLLM counts this step first, and then skips the request in it.
                request.next_decode_eligible_step = self.current_step + 2
        return super().schedule(throttle_prefills)

    def can_cover_prefill(self) -> bool:
        # A stock step waits until the host has guided each round of the burst before.
        guided = any(r.request_id in self._reasoning for r in self.running)
        unfit = self.blocker or self._stock_only or self._too_large(len(self.running))
        return not (guided or unfit)

    def _too_large(self, batch_size: int) -> bool:
        by_size = self.dynamic_sd_lookup  # Its entry for an empty batch is filler.
        drafts = by_size[max(batch_size, 1)] if by_size else self.num_spec_tokens
        return batch_size > self._sizes[drafts][-1]

    def _timed_limits(self, batch_size: int) -> tuple[dict[str, int], int]:
        """Bounds on a burst's rounds, and the drafts that each round verifies."""
        by_size = self.dynamic_sd_lookup  # The user's own choice.
        drafts = by_size[batch_size] if by_size else self.num_spec_tokens
        if not self.worker_bursts:
            return {"first measurement": 1}, drafts
        # Which tokens a seed yields depends on the drafts, so they must not vary.
        seeded = drafts and any(r.request_id in self._seeded for r in self.running)
        if drafts and not (by_size or seeded):
            drafts = self.tuner.choose(batch_size)
        host = None
        if self.overlap:
            host = self.overlap.seconds_to_hide(batch_size, self.held_tokens)
            if any(r.request_id in self._reasoning for r in self.running):
                host *= _GUIDED_LENGTH
        seconds = self.round_times.estimate(batch_size, drafts)
        return round_limits(self.switches, seconds, host), drafts

    def complete_step(self, step: SchedulerOutput) -> None:
        set_plan(step, self._plan(step))

    def advance_requests(self, step: SchedulerOutput) -> None:
        plan = get_plan(step)
        for request in step.scheduled_new_reqs:
            if request.req_id in self._reasoning:
                plan.reasoning[request.req_id] = self._reasoning[request.req_id]
                self._preparing.add(request.req_id)
        if plan.rounds and self.num_spec_tokens:
            # A stock step that follows must not verify drafts that were not made.
            step.num_spec_tokens_to_schedule = plan.drafts
            self.tuner.launched(len(step.num_scheduled_tokens), plan.drafts)
        super().advance_requests(step)
        if plan.rounds and self.worker_bursts:
            # The worker makes the masks, so the engine need not wait for earlier tokens.
            step.has_structured_output_requests = False
            step.has_structured_output_spec_decode = False
            step.pending_structured_output_tokens = False
        if plan.rounds and self.scheduler_config.async_scheduling:
            booking.book(self, step, plan)

    def _plan(self, step: SchedulerOutput) -> StepPlan:
        scheduled = step.num_scheduled_tokens
        requests = [self.requests[request_id] for request_id in scheduled]
        if not requests:
            return StepPlan()
        if step.scheduled_new_reqs or any(r.is_prefill_chunk for r in requests):
            return StepPlan(prefill=True)
        if self.blocker is not None:
            return StepPlan(fallback=self.blocker)
        if step.has_sync_kv_loads:
            return StepPlan(fallback="KV load within the step")
        if not self._preparing.isdisjoint(scheduled):
            return StepPlan()  # No burst has come back, so the worker may never report.
        for request_id, reason in self._stock_only.items():
            if request_id in scheduled:
                return StepPlan(fallback=reason)
        if self._too_large(len(requests)):
            return StepPlan(fallback="batch too large")

        limits, drafts = self._timed_limits(len(requests))
        width, step_tokens = drafts + 1, self.scheduler_config.max_num_batched_tokens
        # vLLM sizes sliding-window caches for this many tokens of a request in each
        # step, and its buffer of routed experts for this many of the whole batch.
        if self.aux_output_connector is not None:
            step_tokens //= len(requests)
        limits["--max-num-batched-tokens"] = max(step_tokens // width, 1)
        if self.num_spec_tokens:
            # A round scores K+1 tokens for every request, so stop bursting before any
            # would pass `max_model_len`.
            room = self.max_model_len - max(r.num_computed_tokens for r in requests)
            limits["--max-model-len"] = (room - self.num_spec_tokens - 1) // width
            if limits["--max-model-len"] < 1:
                return StepPlan(fallback="speculation near max_model_len")
            # Nothing may be booked for a worker that might decline.
            if not self.worker_bursts and min(scheduled.values()) <= drafts:
                return StepPlan()
        limits["requests end"] = self._rounds_needed(requests, drafts)
        limits["KV blocks"] = reserve_rounds(self, step, min(limits.values()), width)
        if not limits["KV blocks"]:
            return StepPlan(fallback="no free KV block")
        limit = min(limits, key=limits.__getitem__)
        return StepPlan(limits[limit], drafts, limit)

    def _rounds_needed(self, requests: list[Request], drafts: int) -> int:
        per_round = self.tuner.expected_tokens(drafts)
        rounds = max(
            (
                min(r.max_tokens, self.max_model_len - r.num_prompt_tokens)
                - r.num_output_tokens
            )
            / per_round
            - r.num_output_placeholder_steps
            for r in requests
        )
        return max(math.ceil(rounds), 1)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        plan, output = get_plan(scheduler_output), model_runner_output
        queued = self.take_oldest(scheduler_output, isinstance(output, BurstOutput))
        notes = get_notes(output)
        self._preparing.difference_update(notes.prepared)
        self._stock_only |= {
            name: why for name, why in notes.declined.items() if name in self.requests
        }
        if isinstance(output, BurstOutput):
            self.worker_bursts = True
            booking.settle(self, scheduler_output, plan, output)
            self._observe(queued, plan, output)
            # Clear the scheduled drafts: vLLM would count the burst's tokens as one
            # verification, and subtract its rejections a second time.
            scheduler_output.scheduled_spec_decode_tokens = {}
        elif scheduler_output.num_scheduled_tokens:
            declined = "declined by worker" if plan.rounds else None
            self._reporter.stock_step(output, plan.fallback or declined)
        return super().update_from_output(scheduler_output, output)

    def _observe(self, queued: Queued, plan: StepPlan, output: BurstOutput) -> None:
        size, timing = len(output.req_ids), output.timing
        if not output.rounds_run:
            return
        seconds = timing.busy / output.rounds_run
        self.round_times.observe(size, plan.drafts, seconds)
        # A burst queued past every request's end is empty.
        if any(output.sampled_token_ids):
            waited = device_wait(queued, timing.waited, seconds)
            self._reporter.burst(plan, output, waited)
        if self.overlap:
            self.overlap.observe(queued, size, timing, seconds)
        if plan.drafts and output.log is not None:
            self.tuner.observe(output.log)

    def append_tokens(
        self, request: Request, tokens: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        """Checking token by token would be most of the host's work for a large burst."""
        head = tokens[:-1]
        if not head or is_stale or booking.may_stop(request, head, self.max_model_len):
            return super().append_tokens(request, tokens, is_stale)
        request.append_output_token_ids(head)
        if request.num_output_placeholders > 0:
            request.num_output_placeholders -= len(head)
        _, stopped = super().append_tokens(request, tokens[-1:])
        return tokens, stopped

    def make_stats(self, *args: Any, **kwargs: Any) -> Any:
        return self._reporter.amend(super().make_stats(*args, **kwargs))


@cache
def _async_twin(cls: type) -> type:
    """`cls`, which may be a user's subclass, on top of vLLM's async scheduler."""
    if issubclass(cls, AsyncScheduler):
        return cls
    return type(f"Async{cls.__name__}", (cls, AsyncScheduler), {})
