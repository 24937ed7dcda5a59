"""vLLM's model runner, which hands planned decode steps to the executor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import BatchReqState

from vllm_plugin_zero.engine.messages import PROCESSED, StepPlan, ZeroOutput, get_plan
from vllm_plugin_zero.engine.record import Rounds, StepRecord, StockStep
from vllm_plugin_zero.executor.burst import Burst
from vllm_plugin_zero.executor.device import Device, Lap
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.stages.grammar.stage import Grammar
from vllm_plugin_zero.worker import lengths
from vllm_plugin_zero.worker.adapter_loading import load_adapters
from vllm_plugin_zero.worker.leading_rounds import prepend_rounds
from vllm_plugin_zero.worker.ledger import Ledger
from vllm_plugin_zero.worker.notes import NoteTaker
from vllm_plugin_zero.worker.outputs import PendingBurstOutput, amended, as_ours
from vllm_plugin_zero.worker.queries import as_query
from vllm_plugin_zero.worker.start_up import RecordingRunner


@dataclass
class _Launched:
    """What `execute_model` leaves for `sample_tokens`."""

    step: SchedulerOutput
    may_wait: bool = False  # For the last step, before any rounds are launched.
    bursts: list[Burst] = field(default_factory=list)
    output: PendingBurstOutput | None = None  # If rounds do the whole step.
    stock: StockStep | None = None
    laps: list[Lap] = field(default_factory=list)  # Around its forward pass and sampling.

    def record(self) -> StepRecord:
        """Waits for the device."""
        rounds, stock = None, self.stock
        if self.bursts:
            members = get_plan(self.step).leaders or [*self.step.num_scheduled_tokens]
            rounds = Rounds.of(members, [burst.result() for burst in self.bursts])
        if stock and len(self.laps) == 3:  # Pooling samples nothing.
            start, forward, sampling = self.laps
            stock = stock._replace(
                overlapped=not forward.caught_up,
                paced_seconds=forward.seconds() * sampling.caught_up,
                waited=start.seconds() * start.caught_up,
            )
        return StepRecord(rounds, stock, self.may_wait)


class ZeroModelRunner(RecordingRunner):
    def __init__(self, vllm_config: VllmConfig, zero_device: Device) -> None:
        super().__init__(vllm_config, zero_device)
        self._had_calls = False  # Since the last step. Any call may change the weights.
        self.ledger = Ledger(vllm_config.max_concurrent_batches)
        self._notes = NoteTaker()
        self._launched = _Launched(SchedulerOutput.make_empty())
        # The last burst's requests and draft count, until vLLM has been told of them.
        self._drafted: tuple[list[str], int] | None = None

    @torch.inference_mode()
    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        """Launch a step: a burst, or vLLM's own step with any rounds ahead of it."""
        step, plan = scheduler_output, get_plan(scheduler_output)
        self._launched = launched = _Launched(step, self._may_wait(step))
        # Before the fence, so that on a CPU this overlaps the burst that is running.
        self._drop_stale_graphs()
        self.zero_device.fence()
        self._refresh_draft_head(step)
        if self.executor is not None and plan.replaces_step:
            launched.output = self._burst(step, plan)
            return None
        self._report_drafts()
        output = super().execute_model(step, *args, **kwargs)  # See `before_stock_step`.
        if kwargs.get("dummy_run"):
            return output
        if not step.num_scheduled_tokens:
            return self._conclude(output)
        has_prefill = self.execute_model_state.input_batch.has_prefill
        launched.stock = StockStep(has_prefill, self.blocker or plan.fallback)
        launched.laps.append(self.zero_device.lap())
        return output

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        launched, state = self._launched, self.execute_model_state
        if launched.output is not None:
            return self._conclude(launched.output)
        if state is None:
            return super().sample_tokens(grammar_output)
        output = super().sample_tokens(grammar_output)
        if self.executor and self.pipeline.drafter:
            # The next round verifies these drafts, and must know which are filler.
            rows = state.input_batch.idx_mapping
            self.pipeline.drafter.publish(rows, state.num_spec_tokens_to_schedule)
        launched.laps.append(self.zero_device.lap())
        return self._conclude(output)

    def before_forward(self) -> None:
        self._launched.laps.append(self.zero_device.lap())

    def pool(self) -> Any:
        return self._conclude(super().pool())

    def _may_wait(self, step: SchedulerOutput) -> bool:
        """Whether the host may wait for the last step before it launches any rounds."""
        last = self._launched.step
        remaps = self.lora_config is not None and (  # vLLM then synchronises.
            step.num_scheduled_tokens != last.num_scheduled_tokens
            or get_plan(step).drafts != get_plan(last).drafts
        )
        return (remaps or get_plan(last).guided) and self.zero_device.is_busy()

    def _conclude(self, output: Any) -> Any:
        """Add the tokens of any leading rounds, the notes and the step's record."""
        launched = self._launched
        notes = self._notes.take(launched.step)._replace(
            has_recordings=self.executor is not None,
            own_drafts=self.drafts_blocker is None,
            rows=len(self.executor.queries) if self.executor else 0,
        )
        record = cache(launched.record)
        if self.is_serving and launched.step.num_scheduled_tokens:
            self.ledger.add(record)

        def complete(ready: ModelRunnerOutput) -> ZeroOutput:
            if leaders := get_plan(launched.step).leaders:
                prepend_rounds(leaders, launched.bursts, ready)
            ours = as_ours(ready)
            ours.notes, ours.record = notes, record()
            return ours

        return amended(output, complete) if self.is_last_pp_rank else output

    def _burst(self, step: SchedulerOutput, plan: StepPlan) -> PendingBurstOutput:
        request_ids = [*step.num_scheduled_tokens]
        if self._drafted and self._drafted[0] != request_ids:
            self._report_drafts()  # The last burst's requests may not all be in this one.
        self.apply_schedule(step)
        self.kv_connector.pre_forward(step)
        pending = PendingBurstOutput(request_ids, self._launch(request_ids, plan))
        assert self.executor is not None
        self.executor.unpack_early(pending.burst)
        if self.speculator is not None:
            self._drafted = request_ids, plan.drafts
        if self.aux_output_connector is not None:
            pending.experts = self.await_routed_experts(step)
        if step.kv_connector_metadata is not None:
            # A connector orders its copies after what is launched now.
            self.zero_device.fence()
            self.kv_connector.finish_forward()
            pending.take_transfers = self.kv_connector.transfer_results_taker()
            pending.transfers = self.kv_connector.post_forward(step.finished_req_ids)
        return pending

    def before_stock_step(self, step: SchedulerOutput) -> None:
        """Launch the leading rounds, in equal parts if no recording holds them all."""
        if not (members := (plan := get_plan(step)).leaders):
            return
        assert self.executor is not None
        self.protect_saved_blocks(step)
        parts = cdiv(len(members), self.executor.recordings.largest(plan.drafts))
        for start in range(0, len(members), size := cdiv(len(members), parts)):
            self._launch(members[start : start + size], plan)
            self.zero_device.fence()
        # The stock step plans its attention by these upper bounds.
        rows = [self.req_states.req_id_to_index[name] for name in members]
        self.req_states.num_computed_tokens_np[rows] += plan.tokens

    def prepare_inputs(
        self, step: SchedulerOutput, batch: BatchReqState, *args: Any, **kwargs: Any
    ) -> Any:
        if self.executor is not None and (
            self.executor.ended_early or lengths.may_decode_as_prefill(batch)
        ):
            self.executor.ended_early = False
            lengths.read_exact_lengths(self.req_states, batch)
        return super().prepare_inputs(step, batch, *args, **kwargs)

    def _launch(self, request_ids: Sequence[str], plan: StepPlan) -> Burst:
        assert self.executor is not None
        burst = self.executor.launch(request_ids, plan.rounds, plan.drafts, plan.choice)
        if burst.recording_failed:
            self._notes.declined |= dict.fromkeys(request_ids, "recording failed")
        self._launched.bursts.append(burst)
        return burst

    def finish_bursts(self) -> None:
        """Wait until nothing in flight reads the device's memory."""
        self._had_calls = True
        if self.executor is not None:
            self.executor.drain()

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        if self.executor is None:
            return
        plan, notes = get_plan(scheduler_output), self._notes
        for request in scheduler_output.scheduled_new_reqs:
            name, options = request.req_id, self.pipeline.options(request)
            query = as_query(self, request, options, plan.salts.get(name))
            self.executor.queries.admit([query])
            if (grammar := self.pipeline.grammar) and grammar.name in options:
                compiled = grammar.admit(request, plan.reasoning.get(name, {}))
                if name in plan.reasoning:  # Nobody awaits the self-check's.
                    notes.preparing[name] = compiled
            if query.row in self.custom_processors.taken:
                notes.declined[name] = PROCESSED
            elif self.custom_processors.exist:
                notes.unprocessed.append(name)
        self.custom_processors.taken.clear()

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().update_requests(scheduler_output)
        if self.lora_config is not None:
            self._notes.failed |= load_adapters(self, scheduler_output)

    def remove_request(self, request_id: str) -> bool:
        self._notes.forget(request_id)
        if self.executor is not None:
            self.executor.queries.free(request_id)
            if self.pipeline.grammar:
                self.pipeline.grammar.free(request_id)
        return super().remove_request(request_id)

    def take_draft_token_ids(self) -> DraftTokenIds | None:
        self._report_drafts()
        return super().take_draft_token_ids()

    @torch.inference_mode()
    def _report_drafts(self) -> None:
        """The scheduler needs their number, and for a stock step's masks their ids."""
        if self._drafted is None or self.executor is None:
            return
        (request_ids, count), self._drafted = self._drafted, None
        states, queries = self.req_states, self.executor.queries
        request_ids = [name for name in request_ids if name in states.req_id_to_index]
        guided = any(Grammar.name in queries[r].options for r in request_ids)
        drafts = states.draft_tokens[:, :count]
        if guided:
            self.zero_device.fence()
            rows = np.array([states.req_id_to_index[name] for name in request_ids])
            drafts = drafts[queries.send(rows)]
        batch = SimpleNamespace(req_ids=request_ids, has_structured_output_reqs=guided)
        self.draft_tokens_handler.set_draft_tokens(batch, drafts)

    def _drop_stale_graphs(self) -> None:
        """vLLM's graphs hold the old addresses too."""
        if self.executor and self.weight_watch and self.weight_watch.moved():
            logger.warning(
                "The weights have moved, so all recorded steps are dropped. "
                "Update weights in place, as with `p.data.copy_(new)`, to keep them."
            )
            self.executor.drain()
            self.executor.recordings.discard()
            self.release_graphs()

    def _refresh_draft_head(self, step: SchedulerOutput) -> None:
        """A trainer in this process changes weights without a call, between batches."""
        if self.draft_head is not None and step.num_scheduled_tokens:
            is_new_batch = not step.scheduled_cached_reqs.req_ids
            self.draft_head.follow_weights(self._had_calls or is_new_batch)
            self._had_calls = False
