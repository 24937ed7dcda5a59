"""Chooses who bursts in a step, and for how many rounds.

vLLM has scheduled the step as it would without us. If every request in it can burst, the
first round does that work. Otherwise a stock step does, and the requests that can burst
run rounds ahead of it, while the host launches it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.engine.messages import StepPlan
from vllm_plugin_zero.engine.own_drafts import MOST_BURST_TOKENS
from vllm_plugin_zero.executor.burst import Choice
from vllm_plugin_zero.scheduler.draft_tuner import DraftTuner
from vllm_plugin_zero.scheduler.pacing import Pacer
from vllm_plugin_zero.scheduler.roster import Roster

# Adds KV blocks to a step, and returns how many of the planned rounds they hold.
Reserve = Callable[[SchedulerOutput, dict[Request, int], StepPlan], int]
# vLLM pads all logprobs of a step to those of its widest request. Beyond this width, the
# padding of the rounds' tokens would take too much of the host's memory.
_WIDEST_PADDING = 256


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_step_tokens: int
    most_drafts: int  # That vLLM knows of.
    batch_sizes: Mapping[int, Sequence[int]]  # By the number of drafts.
    returns_experts: bool
    vllm_chooses_drafts: bool  # By a table of batch sizes.
    # Up to this size, a batch always verifies the most drafts that rounds can make.
    # Rounding depends on the width, so a lone request gets the same tokens each time.
    always_widest: int
    round_by_round: int  # Up to this size, the worker chooses the drafts of each round.

    @property
    def last_start(self) -> float:
        """A round scores its drafts and makes as many more, within `max_model_len`."""
        drafts = self.most_drafts
        return self.max_model_len - 2 * drafts - 2 if drafts else math.inf


@dataclass
class Planner:
    limits: Limits
    roster: Roster
    pacer: Pacer
    tuner: DraftTuner
    reserve: Reserve
    blocker: str | None  # Why no step of this engine can be a burst.
    has_recordings: bool = False  # True once a worker has said so.
    own_drafts: bool = False  # Likewise: whether its rounds draft by themselves.

    def must_wait(self, running: Sequence[Request]) -> bool:
        """Whether tokens that are only booked would narrow a lone request's rounds."""
        if not self.own_drafts or not len(running) == 1 <= self.limits.always_widest:
            return False
        room = self.limits.max_model_len - 1 - running[0].num_computed_tokens
        return (
            room <= max(self.limits.batch_sizes) and running[0].num_in_flight_tokens > 0
        )

    def plan(self, step: SchedulerOutput, requests: Sequence[Request]) -> StepPlan:
        """`requests` are those that the step schedules."""
        if not requests:
            return StepPlan()
        if step.scheduled_new_reqs or any(r.is_prefill_chunk for r in requests):
            return self._before_stock_step(step, requests)
        if reason := self._fallback(step, requests):
            plan = self._before_stock_step(step, requests)
            plan.fallback = reason
            return plan
        if not self.roster.preparing.isdisjoint(step.num_scheduled_tokens):
            return StepPlan()
        return self._whole_step(step, requests)

    def _fallback(self, step: SchedulerOutput, requests: Sequence[Request]) -> str | None:
        """Why a round cannot do the work of a step that only decodes."""
        if self.blocker is not None:
            return self.blocker
        if step.has_sync_kv_loads:
            return "KV load within the step"
        if stock_only := self.roster.stock_only:
            for request_id in step.num_scheduled_tokens:
                if request_id in stock_only:
                    return stock_only[request_id]
        if len(requests) > self.limits.batch_sizes[step.num_spec_tokens_to_schedule][-1]:
            return "batch too large"
        if max(r.num_computed_tokens for r in requests) > self.limits.last_start:
            return "speculation near max_model_len"
        return None

    def _whole_step(self, step: SchedulerOutput, requests: Sequence[Request]) -> StepPlan:
        if not self.has_recordings:
            return StepPlan()
        starts = {request: request.num_computed_tokens for request in requests}
        plan = self._with_drafts(step, starts)
        # Without drafts of its own, a round needs no more blocks than vLLM has granted.
        for tried in (plan, StepPlan()) if self.own_drafts else (plan,):
            fewest = tried.choice.drafts[0] if tried.choice else tried.drafts
            bounds = self.pacer.round_limits(step, len(requests), fewest, False)
            if (plan := self._fit(step, starts, tried, bounds)).rounds:
                return plan
        return StepPlan(fallback="no free KV block")

    def _with_drafts(self, step: SchedulerOutput, starts: dict[Request, int]) -> StepPlan:
        size, guided = len(starts), bool(self.roster.guided)
        if self.own_drafts:
            most = self._most_own_drafts(starts)
            is_fixed = size <= self.limits.always_widest
        else:
            most = step.num_spec_tokens_to_schedule
            # With vLLM's verification, a seed's tokens depend on the number of drafts.
            is_fixed = self.limits.vllm_chooses_drafts or bool(self.roster.seeded)
        plan = StepPlan(drafts=most, guided=guided)
        if is_fixed or not most:
            return plan
        if size > self.limits.round_by_round or len(self.tuner.choices) == 1:
            plan.drafts = self.tuner.choose(size, most, guided)
            return plan
        budget = self.pacer.switches.burst_ms / 1e3 or math.inf
        chosen = self.tuner.for_each_round(size, most, guided, budget)
        if isinstance(chosen, Choice):
            plan.choice = chosen
        else:
            plan.drafts = chosen
        return plan

    def _most_own_drafts(self, starts: dict[Request, int]) -> int:
        room = self.limits.max_model_len - 1 - max(starts.values())
        return max(
            drafts
            for drafts, sizes in self.limits.batch_sizes.items()
            if not drafts or (drafts < room and len(starts) <= sizes[-1])
        )

    def _before_stock_step(
        self, step: SchedulerOutput, requests: Sequence[Request]
    ) -> StepPlan:
        # vLLM's store of routed experts takes the rows of one pass in each step.
        cannot_lead = self.blocker or self.limits.returns_experts or step.skip_drafts
        if cannot_lead or not self.has_recordings or not self.pacer.may_lead():
            return StepPlan()
        scheduled, stock_only = step.num_scheduled_tokens, self.roster.stock_only
        newcomers = {request.req_id for request in step.scheduled_new_reqs}
        pads_logprobs = stock_only and any(map(_has_wide_logprobs, requests))
        starts, width = {}, 1
        for request in requests:
            name = request.request_id
            start = request.num_computed_tokens + scheduled[name]
            if not (
                name in stock_only
                or name in newcomers
                or request.is_prefill_chunk
                # vLLM makes its mask for the stock step from the tokens that it has seen.
                or request.use_structured_output
                or (pads_logprobs and request.sampling_params.num_logprobs is not None)
                or start > self.limits.last_start
                or self._tokens_left(request) - request.num_output_placeholder_steps < 2
            ):
                starts[request], width = start, max(width, scheduled[name])
        # The last round makes the drafts that the stock step verifies.
        enough = [drafts for drafts in self.limits.batch_sizes if drafts + 1 >= width]
        if not starts or not enough:
            return StepPlan()
        plan = StepPlan(drafts=min(enough), leaders=[r.request_id for r in starts])
        if self.own_drafts:
            most = self._most_own_drafts(starts)
            plan.drafts = self.tuner.choose(len(starts), most, plan.guided)
        bounds = self.pacer.round_limits(step, len(starts), plan.drafts, True)
        return self._fit(step, starts, plan, bounds)

    def _fit(
        self,
        step: SchedulerOutput,
        starts: dict[Request, int],
        plan: StepPlan,
        bounds: dict[str, int],
    ) -> StepPlan:
        """Give `plan` as many rounds as fit. `starts` has each member's position,
        with the tokens of any stock step counted.
        """
        if min(bounds.values()) < 1:
            return StepPlan()
        limits, width, leads = self.limits, plan.drafts + 1, bool(plan.leaders)
        # vLLM sizes sliding-window caches for this many tokens of a request in each
        # step, and its buffer of routed experts for this many of the whole batch.
        tokens = limits.max_step_tokens
        tokens -= max(start - r.num_computed_tokens for r, start in starts.items())
        if limits.returns_experts:
            tokens //= len(starts)
        bounds["--max-num-batched-tokens"] = max(tokens // width, int(not leads))
        if self.own_drafts and plan.drafts:
            bounds["tokens with drafts"] = MOST_BURST_TOKENS // width
        room = limits.max_model_len - max(starts.values()) - limits.most_drafts - 1
        bounds["--max-model-len"] = room // width
        per_round = self.tuner.acceptance[plan.guided].tokens[plan.drafts]
        needed = max(
            self._tokens_left(request) / per_round - request.num_output_placeholder_steps
            for request in starts
        )
        bounds["requests end"] = max(math.ceil(needed) - leads, 1)
        plan.rounds = min(bounds.values())
        bounds["KV blocks"] = plan.rounds = self.reserve(step, starts, plan)
        plan.limit = min(bounds, key=bounds.__getitem__)
        return plan if plan.rounds else StepPlan()

    def _tokens_left(self, request: Request) -> int:
        """Tokens that the request may still get, those in flight included."""
        room = self.limits.max_model_len - request.num_prompt_tokens
        return min(request.max_tokens, room) - request.num_output_tokens


def _has_wide_logprobs(request: Request) -> bool:
    return not 0 <= (request.sampling_params.num_logprobs or 0) <= _WIDEST_PADDING
