"""vLLM's scheduler, with rounds added to its steps."""

from functools import cache, partial
from importlib.metadata import entry_points
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.sample.logits_processor.loader import LOGITSPROCS_GROUP

from vllm_plugin_zero.config import steps_block_host
from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.eligibility import config_blocker
from vllm_plugin_zero.engine.messages import (
    PROCESSED,
    get_notes,
    get_plan,
    get_record,
    set_plan,
)
from vllm_plugin_zero.engine.own_drafts import own_draft_sizes
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.scheduler import booking
from vllm_plugin_zero.scheduler.draft_tuner import DraftTuner
from vllm_plugin_zero.scheduler.lookahead import reserve_rounds
from vllm_plugin_zero.scheduler.pacing import Pacer, make_pacer
from vllm_plugin_zero.scheduler.planning import Limits, Planner
from vllm_plugin_zero.scheduler.reporting import StepReporter
from vllm_plugin_zero.scheduler.roster import Roster
from vllm_plugin_zero.scheduler.vllm_stats import UnseenWork
from vllm_plugin_zero.stages.drafters.registry import registration
from vllm_plugin_zero.stages.grammar import matchers
from vllm_plugin_zero.upstream.scheduler import BaseScheduler

_FEW_REQUESTS = 4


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
        self.roster, self.pacer = Roster(), self.make_pacer()
        self.planner = self._make_planner()
        blocker = self.planner.blocker
        self._reporter = StepReporter(self.vllm_config, blocker, self.collect_stats)
        self._has_processors = bool(
            self.vllm_config.model_config.logits_processors
            or entry_points(group=LOGITSPROCS_GROUP)
        )
        self._has_output = False
        # For the check of the books when the engine falls idle.
        self._latest: SchedulerOutput | None = None
        self._booked = 0
        self._free_when_idle = self.kv_cache_manager.block_pool.get_num_free_blocks()
        self.leaked: dict[str, int] = {}

    def make_pacer(self) -> Pacer:
        return make_pacer(self.vllm_config, self)

    def _make_planner(self) -> Planner:
        config, on_host = self.vllm_config, steps_block_host()
        blocker, by_matches = config_blocker(config), registration(config).matches
        sizes = ({} if blocker else own_draft_sizes(config)) | batch_sizes(config)
        # Under a launcher each rank has its own scheduler, and their clocks differ.
        has_clock = (
            self.parallel_config.distributed_executor_backend != "external_launcher"
        )
        # On a GPU a dense model scores a few dozen tokens in the time of one.
        is_cheap = not (on_host or config.model_config.is_moe)
        limits = Limits(
            max_model_len=self.max_model_len,
            max_step_tokens=self.scheduler_config.max_num_batched_tokens,
            most_drafts=self.num_spec_tokens,
            batch_sizes=sizes,
            returns_experts=self.aux_output_connector is not None,
            vllm_chooses_drafts=bool(self.dynamic_sd_lookup),
            always_widest=is_cheap * (1 if has_clock else _FEW_REQUESTS),
            round_by_round=_FEW_REQUESTS * (on_host and by_matches and has_clock),
        )
        tuner = DraftTuner([*sizes], self.pacer.round_times, by_matches)
        if not has_clock:
            tuner.choices = [self.num_spec_tokens]
        reserve = partial(reserve_rounds, self)
        return Planner(limits, self.roster, self.pacer, tuner, reserve, blocker)

    def add_request(self, request: Request) -> None:
        super().add_request(request)
        if not self.planner.blocker and request.request_id in self.requests:
            processed = PROCESSED if self._has_processors else None
            reason = self._request_blocker(request, self.vllm_config)
            self.roster.add(request, reason or processed)

    def shutdown(self) -> None:
        self._reporter.close()
        super().shutdown()

    def request_ended(self, request: Request) -> None:
        self.roster.forget(request.request_id)
        if self.planner.has_recordings:
            booking.withdraw(request)

    def should_schedule(self) -> bool:
        bursts = self.planner.blocker is None
        # The first output says which rounds the worker has.
        is_uninformed = bursts and self._latest is not None and not self._has_output
        if is_uninformed or self.planner.must_wait(self.running):
            return False
        return self.pacer.may_schedule(bursts) and super().should_schedule()

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        for request_id in self.roster.preparing if self.planner.has_recordings else ():
            if not (request := self.requests[request_id]).is_prefill_chunk:
                # vLLM counts this step first, and then skips the request in it.
                request.next_decode_eligible_step = self.current_step + 2
        limit = self.max_num_scheduled_tokens
        self.max_num_scheduled_tokens = self.pacer.token_budget(limit)
        try:
            self._latest = step = super().schedule(throttle_prefills)
        finally:
            self.max_num_scheduled_tokens = limit
        self.pacer.scheduled(step)
        return step

    def complete_step(self, step: SchedulerOutput) -> None:
        structured = self.roster.admit(step)
        requests = [self.requests[name] for name in step.num_scheduled_tokens]
        plan = self.planner.plan(step, requests)
        plan.reasoning = structured
        for request in step.scheduled_new_reqs:
            if salt := self.requests[request.req_id].cache_salt:
                plan.salts[request.req_id] = salt
        set_plan(step, plan)

    def advance_requests(self, step: SchedulerOutput) -> None:
        plan = get_plan(step)
        if plan.replaces_step and self.num_spec_tokens:
            # A stock step that follows must not verify drafts that were not made.
            step.num_spec_tokens_to_schedule = plan.drafts
        super().advance_requests(step)
        if plan.replaces_step:
            # The worker makes the masks, so the engine need not wait for earlier tokens.
            step.has_structured_output_requests = False
            step.has_structured_output_spec_decode = False
            step.pending_structured_output_tokens = False
        if plan.rounds and self.scheduler_config.async_scheduling:
            booking.book(self, step, plan)
            self._booked += sum(plan.booked.values())

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        step, output = scheduler_output, model_runner_output
        plan, notes, record = get_plan(step), get_notes(output), get_record(output)
        self._has_output = True
        if notes.has_recordings:
            self.planner.has_recordings, self.planner.own_drafts = True, notes.own_drafts
        self.roster.read(notes, self.requests)
        self.pacer.observe(step, record)
        made, unseen = sum(map(len, output.sampled_token_ids or ())), None
        if (rounds := record.rounds) is not None:
            unseen = UnseenWork(self, step, output, rounds)
            booking.settle(self, step, plan, output)
            self._booked -= sum(plan.booked.values())
            if rounds.number and rounds.log is not None:
                acceptance = self.planner.tuner.acceptance[plan.guided]
                acceptance.observe(rounds.log, rounds.attended)
        outputs = super().update_from_output(step, output)
        sent = (each for client in outputs.values() for each in client.outputs)
        self._reporter.count(plan, record, made, sum(len(o.new_token_ids) for o in sent))
        for stats in filter(None, (o.scheduler_stats for o in outputs.values())):
            if unseen is not None:
                unseen.add_to(stats)
            self._reporter.export(stats, bool(self.running or self.waiting))
        if not (self.requests or self.has_requests()) and step is self._latest:
            self._check_books(notes.rows)
        return outputs

    def _check_books(self, worker_rows: int) -> None:
        """With no request left and no step in flight, nothing may be booked or held."""
        free = self.kv_cache_manager.block_pool.get_num_free_blocks()
        left = {
            "booked tokens": self._booked,
            "KV blocks": self._free_when_idle - free,
            "requests in the planner": len(self.roster),
            "requests in the worker": worker_rows,
        }
        if self.planner.has_recordings and any(left.values()) and not self.leaked:
            self.leaked = left
            counts = ", ".join(f"{count} {name}" for name, count in left.items())
            logger.warning("vllm-plugin-zero: the idle engine still has %s.", counts)

    def append_unchecked(self, request: Request, tokens: list[int]) -> bool:
        """Checking token by token would be most of the host's work for a large burst."""
        if booking.may_stop(request, tokens, self.max_model_len):
            return False
        request.append_output_token_ids(tokens)
        if request.num_output_placeholders > 0:
            request.num_output_placeholders -= len(tokens)
        return True


@cache
def _async_twin(cls: type) -> type:
    """`cls`, which may be a user's subclass, on top of vLLM's async scheduler."""
    if issubclass(cls, AsyncScheduler):
        return cls
    return type(f"Async{cls.__name__}", (cls, AsyncScheduler), {})
