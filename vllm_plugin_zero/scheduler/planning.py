"""Chooses who bursts in a step, and for how many rounds.

vLLM has scheduled the step as it would without us. If every request in it can burst, the
first round does that work. Otherwise a stock step does, and the requests that can burst
run rounds ahead of it, while the host launches it.
"""

import math
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.messages import StepPlan
from vllm_plugin_zero.scheduler.lookahead import reserve_rounds


class Planner:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._sizes = batch_sizes(scheduler.vllm_config)
        # By request id.
        self.stock_only: dict[str, str] = {}  # With the reason.
        self.seeded: set[str] = set()
        self.preparing: set[str] = set()  # A worker is still compiling their grammar.

    def plan(self, step: SchedulerOutput) -> StepPlan:
        requests = [self._scheduler.requests[name] for name in step.num_scheduled_tokens]
        if not requests:
            return StepPlan()
        if step.scheduled_new_reqs or any(r.is_prefill_chunk for r in requests):
            return self._before_stock_step(step, requests)
        if reason := self._fallback(step, requests):
            plan = self._before_stock_step(step, requests)
            plan.fallback = reason
            return plan
        if not self.preparing.isdisjoint(step.num_scheduled_tokens):
            return StepPlan()
        return self._whole_step(step, requests)

    def _fallback(self, step: SchedulerOutput, requests: list[Request]) -> str | None:
        """Why a round cannot do the work of a step that only decodes."""
        if self._scheduler.blocker is not None:
            return self._scheduler.blocker
        if step.has_sync_kv_loads:
            return "KV load within the step"
        for request_id, reason in self.stock_only.items():
            if request_id in step.num_scheduled_tokens:
                return reason
        if len(requests) > self._sizes[step.num_spec_tokens_to_schedule][-1]:
            return "batch too large"
        if max(r.num_computed_tokens for r in requests) > self._last_start(step):
            return "speculation near max_model_len"
        return None

    def _last_start(self, step: SchedulerOutput) -> float:
        """A round scores all its drafts, and makes K more, within `max_model_len`."""
        if not (most := self._scheduler.num_spec_tokens):
            return math.inf
        return self._scheduler.max_model_len - most - step.num_spec_tokens_to_schedule - 2

    def _whole_step(self, step: SchedulerOutput, requests: list[Request]) -> StepPlan:
        scheduler, drafts = self._scheduler, step.num_spec_tokens_to_schedule
        if not scheduler.worker_bursts:
            # The worker may yet run this as a stock step, so nothing can be booked.
            if min(step.num_scheduled_tokens.values()) <= drafts:
                return StepPlan()
            limits = {"first measurement": 1}
        else:
            # Which tokens a seed yields depends on the drafts, so they must not vary.
            fixed = scheduler.dynamic_sd_lookup or any(
                request.request_id in self.seeded for request in scheduler.running
            )
            if drafts and not fixed:
                drafts = scheduler.tuner.choose(len(requests))
            limits = scheduler.pacer.round_limits(step, len(requests), drafts, False)
        starts = {request: request.num_computed_tokens for request in requests}
        plan = self._reserve(step, starts, StepPlan(drafts=drafts), limits)
        return plan if plan.rounds else StepPlan(fallback="no free KV block")

    def _before_stock_step(
        self, step: SchedulerOutput, requests: list[Request]
    ) -> StepPlan:
        scheduler, scheduled = self._scheduler, step.num_scheduled_tokens
        # vLLM's store of routed experts takes the rows of one pass in each step.
        if scheduler.blocker or scheduler.aux_output_connector or step.skip_drafts:
            return StepPlan()
        starts, width = {}, 1
        last_start = scheduler.max_model_len - 2 * scheduler.num_spec_tokens - 2
        newcomers = {request.req_id for request in step.scheduled_new_reqs}
        for request in requests if scheduler.worker_bursts else ():
            name = request.request_id
            start = request.num_computed_tokens + scheduled[name]
            if not (
                name in self.stock_only
                or name in newcomers
                or request.is_prefill_chunk
                # vLLM makes its mask for the stock step from the tokens that it has seen.
                or request.use_structured_output
                or start > last_start
                or self._tokens_left(request) - request.num_output_placeholder_steps < 2
            ):
                starts[request], width = start, max(width, scheduled[name])
        # The last round makes the drafts that the stock step verifies.
        enough = [drafts for drafts in self._sizes if drafts + 1 >= width]
        if not starts or not enough:
            return StepPlan()
        plan = StepPlan(drafts=min(enough), leaders=[r.request_id for r in starts])
        limits = scheduler.pacer.round_limits(step, len(starts), plan.drafts, True)
        return self._reserve(step, starts, plan, limits)

    def _reserve(
        self,
        step: SchedulerOutput,
        starts: dict[Request, int],
        plan: StepPlan,
        limits: dict[str, int],
    ) -> StepPlan:
        """Give `plan` as many rounds as fit. `starts` has each member's position,
        with the tokens of any stock step counted.
        """
        if min(limits.values()) < 1:
            return StepPlan()
        scheduler, width, leads = self._scheduler, plan.drafts + 1, bool(plan.leaders)
        # vLLM sizes sliding-window caches for this many tokens of a request in each
        # step, and its buffer of routed experts for this many of the whole batch.
        tokens = scheduler.scheduler_config.max_num_batched_tokens
        tokens -= max(start - r.num_computed_tokens for r, start in starts.items())
        if scheduler.aux_output_connector is not None:
            tokens //= len(starts)
        limits["--max-num-batched-tokens"] = max(tokens // width, int(not leads))
        if (most := scheduler.num_spec_tokens) or leads:
            room = scheduler.max_model_len - max(starts.values()) - most - 1
            limits["--max-model-len"] = room // width
        per_round = scheduler.tuner.expected_tokens(plan.drafts)
        needed = max(
            self._tokens_left(request) / per_round - request.num_output_placeholder_steps
            for request in starts
        )
        limits["requests end"] = max(math.ceil(needed) - leads, 1)
        plan.rounds = min(limits.values())
        limits["KV blocks"] = plan.rounds = reserve_rounds(scheduler, step, starts, plan)
        plan.limit = min(limits, key=limits.__getitem__)
        return plan if plan.rounds else StepPlan()

    def _tokens_left(self, request: Request) -> int:
        """Tokens that the request may still get, those in flight included."""
        room = self._scheduler.max_model_len - request.num_prompt_tokens
        return min(request.max_tokens, room) - request.num_output_tokens
