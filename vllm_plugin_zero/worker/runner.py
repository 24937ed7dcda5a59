"""vLLM's model runner, which hands planned decode steps to the executor."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds

from vllm_plugin_zero.engine.messages import PROCESSED, Notes, StepPlan, get_plan
from vllm_plugin_zero.executor import SpecStepKind
from vllm_plugin_zero.executor.burst import Burst
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.stages.reasoning import Reasoning
from vllm_plugin_zero.stop_sequences import stop_sequences
from vllm_plugin_zero.worker.adapter_loading import load_adapters
from vllm_plugin_zero.worker.burst_output import PendingBurstOutput
from vllm_plugin_zero.worker.leading_rounds import prepend_rounds
from vllm_plugin_zero.worker.notes import AmendedOutput, with_notes
from vllm_plugin_zero.worker.preparations import Preparations
from vllm_plugin_zero.worker.start_up import RecordingRunner
from vllm_plugin_zero.worker.turns import Turns

# How long a step that has nothing else to do waits for a grammar to compile.
_PATIENCE_SECONDS = 0.01


class ZeroModelRunner(RecordingRunner):
    def __init__(self, vllm_config: VllmConfig, zero_device: Device) -> None:
        super().__init__(vllm_config, zero_device)
        self._had_calls = False  # Since the last step. Any call may change the weights.
        self._pending: PendingBurstOutput | None = None
        self._leading: list[Burst] = []  # Ahead of the current stock step.
        self._preparations = Preparations()
        self._turns = Turns(vllm_config.max_concurrent_batches)
        # The stock step that awaits `sample_tokens`, and when it was launched.
        self._unsampled = SchedulerOutput.make_empty(), 0.0
        # For the current step's notes.
        self._declined: dict[str, str] = {}
        self._failed: dict[str, str] = {}
        self._unprocessed: list[str] = []
        # The requests whose adapter could not be loaded, until they are removed.
        self._without_adapter: dict[str, str] = {}
        # The last burst's requests and draft count, until vLLM has been told of them.
        self._drafted: tuple[list[str], int] | None = None

    def finish_bursts(self) -> None:
        """Wait until nothing in flight reads the device's memory."""
        self._had_calls = True
        if self.executor is not None:
            self.executor.drain()

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        awaited = get_plan(scheduler_output).reasoning
        for request in scheduler_output.scheduled_new_reqs:
            futures = []
            if self.executor is not None:
                self.executor.queries.admit([self._as_query(request)])
                reasoning = awaited.get(request.req_id, Reasoning())
                futures = self.pipeline.admit(request, reasoning)
                self._note_processors(request.req_id)
            if request.req_id in awaited:
                self._preparations.add(request.req_id, futures)

    def _note_processors(self, request_id: str) -> None:
        if self._processors.have_taken(self.req_states.req_id_to_index[request_id]):
            self._declined[request_id] = PROCESSED
        elif self._processors:
            self._unprocessed.append(request_id)

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().update_requests(scheduler_output)
        if self.lora_config is not None:
            self._without_adapter |= load_adapters(self, scheduler_output)
            self._failed = {
                request_id: cause
                for request_id, cause in self._without_adapter.items()
                if request_id in scheduler_output.num_scheduled_tokens
            }

    def remove_request(self, request_id: str) -> bool:
        self._preparations.discard(request_id)
        self._without_adapter.pop(request_id, None)
        if self.executor is not None:
            self.executor.queries.free(request_id)
            self.pipeline.free(request_id)
        return super().remove_request(request_id)

    def _as_query(self, request: NewRequestData) -> Query:
        row = self.req_states.req_id_to_index[request.req_id]
        params, states = request.sampling_params, self.sampler.sampling_states
        stop_ids = [params.eos_token_id, *params.stop_token_ids_set]
        return Query(
            request_id=request.req_id,
            row=row,
            prompt_len=request.prompt_len,
            length_limit=min(request.prompt_len + params.max_tokens, self.max_model_len),
            stop_ids=[t for t in stop_ids if t is not None and 0 <= t < self.vocab_size],
            stop_sequences=stop_sequences(params.extra_args),
            temperature=params.temperature,
            top_k=params.top_k if 0 < params.top_k < self.vocab_size else 0,
            top_p=params.top_p,
            seed=int(states.seeds.np[row]),  # vLLM draws one if the user gave none.
            min_tokens=params.min_tokens,
            options=self.pipeline.options(request),
            params=params,
        )

    @torch.inference_mode()
    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        plan = get_plan(scheduler_output)
        self._turns.begin(scheduler_output)
        # Before the fence, so that on a CPU this overlaps the burst that is running.
        self._drop_stale_graphs()
        self._fence()
        self._refresh_draft_head(scheduler_output)
        if self.executor is not None and plan.replaces_step:
            self._pending = self._burst(scheduler_output, plan)
            return None
        self._report_drafts()
        output = super().execute_model(scheduler_output, *args, **kwargs)
        if kwargs.get("dummy_run"):
            return output
        if not scheduler_output.num_scheduled_tokens:
            return self._with_notes(output, _PATIENCE_SECONDS)
        self._count_stock_step(self.blocker or plan.fallback)
        self._unsampled = scheduler_output, time.perf_counter()
        return output

    def _fence(self) -> None:
        start = time.perf_counter()
        self.zero_device.fence()
        self._turns.skip(time.perf_counter() - start)

    def _launch(self, request_ids: Sequence[str], plan: StepPlan) -> Burst:
        assert self.executor is not None
        burst = self.executor.launch(request_ids, plan.rounds, plan.drafts)
        if burst.shape in self.executor.recordings.failed:
            self._declined |= dict.fromkeys(request_ids, "recording failed")
        return burst

    def before_stock_step(self, step: SchedulerOutput) -> None:
        """Leaders beyond the largest recording run in parts of equal size."""
        if not (members := (plan := get_plan(step)).leaders):
            return
        assert self.executor is not None
        self.protect_saved_blocks(step)
        parts = cdiv(len(members), self.executor.recordings.largest(plan.drafts))
        for start in range(0, len(members), size := cdiv(len(members), parts)):
            self._leading.append(self._launch(members[start : start + size], plan))
            self._fence()
        # The stock step plans its attention by these upper bounds.
        rows = [self.req_states.req_id_to_index[name] for name in members]
        self.req_states.num_computed_tokens_np[rows] += plan.tokens

    def _burst(self, step: SchedulerOutput, plan: StepPlan) -> PendingBurstOutput:
        if self._drafted and self._drafted[0] != [*step.num_scheduled_tokens]:
            self._report_drafts()  # The last burst's requests may not all be in this one.
        self.apply_schedule(step)
        self.kv_connector.pre_forward(step)
        request_ids = list(step.num_scheduled_tokens)
        burst = self._launch(request_ids, plan)
        if self.speculator is not None:
            self._drafted = request_ids, plan.drafts
        pending = PendingBurstOutput(request_ids, burst)
        if self.aux_output_connector is not None:
            pending.experts = self.await_routed_experts(step)
        if step.kv_connector_metadata is not None:
            self._fence()  # A connector orders its copies after what is launched now.
            self.kv_connector.finish_forward()
            pending.take_transfers = self.kv_connector.transfer_results_taker()
            pending.transfers = self.kv_connector.post_forward(step.finished_req_ids)
        return pending

    def _with_notes(self, output: Any, patience: float = 0) -> Any:
        finished = self._preparations.take_finished(patience)
        declined = {
            name: "grammar failed in worker" for name, ok in finished.items() if not ok
        }
        turn = self._turns.end()
        seconds = max(turn.launched - turn.began, 1e-9) if self.executor else 0.0
        declined |= self._declined
        notes = Notes([*finished], declined, self._failed, seconds, self._unprocessed)
        self._declined, self._failed, self._unprocessed = {}, {}, []
        return (
            with_notes(output, notes, turn.note_ready) if self.is_last_pp_rank else output
        )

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
        options = frozenset[str]().union(*(queries[r].query.options for r in request_ids))
        guided = self.pipeline.is_guided(options)
        drafts = states.draft_tokens[:, :count]
        if guided:
            self.zero_device.fence()
            rows = np.array([states.req_id_to_index[name] for name in request_ids])
            drafts = drafts[queries.send(rows)]
        assert self.pipeline.drafter is not None
        batch = self.pipeline.drafter.batch_of(request_ids, guided)
        self.draft_tokens_handler.set_draft_tokens(batch, drafts)

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            return self._with_notes(pending)
        if (state := self.execute_model_state) is None:
            return super().sample_tokens(grammar_output)
        step, launched = self._unsampled
        if step.pending_structured_output_tokens:
            self._turns.skip_wait_for_output(launched)
        output = super().sample_tokens(grammar_output)
        if self.executor and self.pipeline.drafter:
            # The next round verifies these drafts, and must know which are filler.
            rows = state.input_batch.idx_mapping
            self.pipeline.drafter.publish(rows, state.num_spec_tokens_to_schedule)
        if leaders := get_plan(step).leaders:
            bursts, self._leading = self._leading, []
            output = AmendedOutput(output, partial(prepend_rounds, leaders, bursts))
        return self._with_notes(output)

    def pool(self) -> Any:
        return self._with_notes(super().pool())

    def _count_stock_step(self, reason: str | None) -> None:
        prefill = self.execute_model_state.input_batch.has_prefill
        with self.stats.lock:
            self.stats.stock_steps += 1
            if prefill:
                self.stats.step_kinds[SpecStepKind.PREFILL.name] += 1
            elif reason is not None:
                self.stats.fallbacks[reason] += 1
        if self.executor is not None:
            self.executor.note_stock_step()

    def _drop_stale_graphs(self) -> None:
        """vLLM's graphs hold the old addresses too."""
        if self.executor and self._weights and self._weights.moved():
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
            if self._had_calls or not step.scheduled_cached_reqs.req_ids:
                self.draft_head.follow_weights()
            self._had_calls = False
