"""vLLM's scheduler, with rounds added to its steps."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from vllm.sampling_params import SamplingParams, SamplingType
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.sample.logits_processor.loader import LOGITSPROCS_GROUP

from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.eligibility import config_blocker
from vllm_plugin_zero.engine.messages import (
    PROCESSED,
    BurstOutput,
    get_notes,
    get_plan,
    set_plan,
)
from vllm_plugin_zero.engine.switches import engine_switches, hides_host
from vllm_plugin_zero.scheduler import booking, grammar_checks
from vllm_plugin_zero.scheduler.draft_tuner import DraftTuner
from vllm_plugin_zero.scheduler.pacing import make_pacer
from vllm_plugin_zero.scheduler.planning import Planner
from vllm_plugin_zero.scheduler.reporting import StepReporter
from vllm_plugin_zero.scheduler.round_times import RoundTimes
from vllm_plugin_zero.stages.grammar import matchers
from vllm_plugin_zero.stages.reasoning import Reasoning
from vllm_plugin_zero.upstream.scheduler import BaseScheduler


class ZeroScheduler(BaseScheduler):
    """vLLM admits, preempts and schedules as it would. We add rounds to each step."""

    max_num_scheduled_tokens: int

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
        if hides_host(self.vllm_config):
            grammar_checks.install()
        self.switches = engine_switches(self.vllm_config)
        self.blocker = config_blocker(self.vllm_config)
        # False until a worker has reported that it has recorded its rounds.
        self.worker_bursts = False
        self.round_times = RoundTimes()
        self.tuner = DraftTuner([*batch_sizes(self.vllm_config)], self.round_times)
        # Under a launcher each rank has its own scheduler, and their clocks differ.
        backend = self.parallel_config.distributed_executor_backend
        if backend == "external_launcher" or self.dynamic_sd_lookup:
            del self.tuner.choices[1:]
        self.pacer, self.planner = make_pacer(self), Planner(self)
        # Each structured request's state on arrival: a worker follows from token one.
        self._reasoning: dict[str, Reasoning] = {}
        self._reporter = StepReporter(self, self.blocker)
        self._has_processors = bool(
            self.vllm_config.model_config.logits_processors
            or entry_points(group=LOGITSPROCS_GROUP)
        )

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if self.blocker or request.request_id not in self.requests:
            return
        if reason := self._request_blocker(request, self.vllm_config):
            self.planner.stock_only[request.request_id] = reason
        elif self._has_processors:
            self.planner.stock_only[request.request_id] = PROCESSED
        if request.sampling_params.sampling_type == SamplingType.RANDOM_SEED:
            self.planner.seeded.add(request.request_id)
        if (structure := request.structured_output_request) is not None:
            self._reasoning[request.request_id] = Reasoning(
                structure.reasoning_ended, structure.reasoning_parser_kwargs
            )

    def shutdown(self) -> None:
        self._reporter.close()
        super().shutdown()

    def forget_request(self, request_id: str) -> None:
        self._reporter.request_ended(self.requests[request_id])
        self._reasoning.pop(request_id, None)
        self.planner.stock_only.pop(request_id, None)
        self.planner.seeded.discard(request_id)
        self.planner.preparing.discard(request_id)

    def before_handover(self, request: Request) -> None:
        if self.worker_bursts:
            booking.withdraw(request)

    def should_schedule(self) -> bool:
        return self.pacer.may_schedule() and super().should_schedule()

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        for request_id in self.planner.preparing if self.worker_bursts else ():
            if not (request := self.requests[request_id]).is_prefill_chunk:
                # vLLM counts this step first, and then skips the request in it.
                request.next_decode_eligible_step = self.current_step + 2
        limit = self.max_num_scheduled_tokens
        self.max_num_scheduled_tokens = self.pacer.token_budget(limit)
        try:
            step = super().schedule(throttle_prefills)
        finally:
            self.max_num_scheduled_tokens = limit
        self.pacer.scheduled(step)
        return step

    def complete_step(self, step: SchedulerOutput) -> None:
        set_plan(step, self.planner.plan(step))

    def advance_requests(self, step: SchedulerOutput) -> None:
        plan = get_plan(step)
        for request in step.scheduled_new_reqs:
            if request.req_id in self._reasoning:
                plan.reasoning[request.req_id] = self._reasoning[request.req_id]
                self.planner.preparing.add(request.req_id)
        if plan.replaces_step and self.num_spec_tokens:
            # A stock step that follows must not verify drafts that were not made.
            step.num_spec_tokens_to_schedule = plan.drafts
            self.tuner.launched(len(step.num_scheduled_tokens), plan.drafts)
        super().advance_requests(step)
        if plan.replaces_step and self.worker_bursts:
            # The worker makes the masks, so the engine need not wait for earlier tokens.
            step.has_structured_output_requests = False
            step.has_structured_output_spec_decode = False
            step.pending_structured_output_tokens = False
        if plan.rounds and self.scheduler_config.async_scheduling:
            booking.book(self, step, plan)

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        step, output = scheduler_output, model_runner_output
        plan, notes = get_plan(step), get_notes(output)
        self.worker_bursts |= notes.turn > 0
        self.planner.preparing.difference_update(notes.prepared)
        for name in notes.unprocessed:
            if self.planner.stock_only.get(name) == PROCESSED:
                del self.planner.stock_only[name]
        self.planner.stock_only |= {
            name: why for name, why in notes.declined.items() if name in self.requests
        }
        self.pacer.observe(step, output)
        self._reporter.observe(step, output)
        if isinstance(output, BurstOutput):
            booking.settle(self, step, plan, output)
            if output.rounds_run:
                seconds = output.timing.busy / output.rounds_run
                self.round_times.observe(len(output.members), plan.drafts, seconds)
                if plan.drafts and output.log is not None:
                    self.tuner.observe(output.log)
        return super().update_from_output(step, output)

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
