"""Turns vLLM's decode steps into bursts, and keeps its token counts right."""

import math
from dataclasses import replace
from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.config import Switches
from vllm_plugin_zero.engine.eligibility import (
    burst_rows,
    config_blocker,
    request_blocker,
)
from vllm_plugin_zero.engine.messages import BurstOutput, BurstPlan, get_plan, set_plan
from vllm_plugin_zero.engine.pacing import RoundTimes, rounds_in_budget


class ZeroScheduler(Scheduler):
    """vLLM schedules one token for each request; we add the burst's other rounds.

    Their KV slots are reserved as look-ahead. Under async scheduling their tokens
    are also booked at once, because the next step is scheduled before this one
    returns and the runner takes the counts as upper bounds. The output then
    settles the difference.
    """

    def __new__(cls, vllm_config: Any, *args: Any, **kwargs: Any) -> "ZeroScheduler":
        if cls is ZeroScheduler and vllm_config.scheduler_config.async_scheduling:
            cls = ZeroAsyncScheduler
        return super().__new__(cls)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.switches = Switches.from_env()
        if self.parallel_config.distributed_executor_backend == "external_launcher":
            # Each rank has its own scheduler there, so no clock may decide.
            self.switches = replace(self.switches, burst_ms=0)
        self._can_burst = config_blocker(self.vllm_config) is None
        self._max_rows = burst_rows(self.vllm_config)
        self._stock_lookahead: int = self.num_lookahead_tokens
        self._stock_only: dict[str, str] = {}  # Request id -> reason.
        self._round_times = RoundTimes()
        self._next = BurstPlan(rounds=1, drafts=0)

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        known = self._can_burst and request.request_id in self.requests
        if known and (reason := request_blocker(request)):
            self._stock_only[request.request_id] = reason

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self._stock_only.pop(request.request_id, None)
        return super()._free_request(request, *args, **kwargs)

    def schedule(self, *args: Any, **kwargs: Any) -> SchedulerOutput:
        # Until a burst has come back, the worker may yet decline them all.
        if self._round_times:
            self._next = self._longest_burst()
            extra = self._next.rounds * (self._next.drafts + 1) - 1
            self.num_lookahead_tokens = self._stock_lookahead + extra
        return super().schedule(*args, **kwargs)

    def _longest_burst(self) -> BurstPlan:
        seconds = self._round_times.estimate(len(self.running), 0)
        rounds = rounds_in_budget(self.switches, seconds)
        # vLLM sizes sliding-window caches for this many tokens in each step.
        return BurstPlan(min(rounds, self.max_num_scheduled_tokens), 0)

    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        plan = self._plan(scheduler_output) if self._can_burst else None
        super()._update_after_schedule(scheduler_output)
        if plan is not None:
            set_plan(scheduler_output, plan)
        if isinstance(plan, BurstPlan) and self.scheduler_config.async_scheduling:
            self._book(scheduler_output, plan)

    def _plan(self, step: SchedulerOutput) -> BurstPlan | str | None:
        """A burst, the reason against one, or None if the step is not all decodes."""
        requests = [self.requests[request_id] for request_id in step.num_scheduled_tokens]
        if (
            not requests
            or step.scheduled_new_reqs
            or any(request.is_prefill_chunk for request in requests)
        ):
            return None
        for request_id, reason in self._stock_only.items():
            if request_id in step.num_scheduled_tokens:
                return reason
        if len(requests) > self._max_rows:
            return "batch too large"
        if self._admissible_request_waits():
            return BurstPlan(1, self._next.drafts)
        needed = max(
            min(request.max_tokens, self.max_model_len - request.num_prompt_tokens)
            - request.num_output_tokens
            - request.num_output_placeholder_steps
            for request in requests
        )
        return BurstPlan(max(min(self._next.rounds, math.ceil(needed)), 1), 0)

    def _admissible_request_waits(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_num_active_reqs:
            return False
        blocks = cdiv(self.waiting.peek_request().num_tokens, self.block_size)
        return blocks <= self.kv_cache_manager.block_pool.get_num_free_blocks()

    def _book(self, step: SchedulerOutput, plan: BurstPlan) -> None:
        most = plan.rounds * (plan.drafts + 1)
        for request_id, scheduled in step.num_scheduled_tokens.items():
            request = self.requests[request_id]
            room = self.max_model_len - 1 - request.num_computed_tokens
            plan.booked[request_id] = extra = max(min(most - scheduled, room), 0)
            request.num_computed_tokens += extra
            request.num_in_flight_tokens += extra
            request.num_output_placeholders += extra
            # Each round yields at least one token, as each of vLLM's steps does.
            request.num_output_placeholder_steps += plan.rounds - 1

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if isinstance(model_runner_output, BurstOutput):
            plan = get_plan(scheduler_output)
            assert isinstance(plan, BurstPlan)
            self._settle(scheduler_output, plan, model_runner_output)
            seconds = model_runner_output.seconds / plan.rounds
            batch_size = len(model_runner_output.req_ids)
            self._round_times.observe(batch_size, plan.drafts, seconds)
        return super().update_from_output(scheduler_output, model_runner_output)

    def _settle(
        self, step: SchedulerOutput, plan: BurstPlan, output: BurstOutput
    ) -> None:
        """Make the counts what they would be had vLLM scheduled each returned token."""
        for request_id, tokens in zip(
            output.req_ids, output.sampled_token_ids, strict=True
        ):
            if (request := self.requests.get(request_id)) is None:
                continue
            booked = plan.booked.get(request_id, 0)
            request.num_in_flight_tokens -= booked
            if request.num_stale_output_tokens > 0:
                # Preempted since, which reset the other counts.
                request.num_stale_output_tokens -= booked
                continue
            surplus = step.num_scheduled_tokens[request_id] + booked - len(tokens)
            request.num_computed_tokens -= surplus
            if request.num_output_placeholders > 0:
                request.num_output_placeholders -= surplus
                request.num_output_placeholder_steps -= plan.rounds - 1


class ZeroAsyncScheduler(ZeroScheduler, AsyncScheduler):
    pass
