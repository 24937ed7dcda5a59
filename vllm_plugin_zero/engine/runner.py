"""vLLM's model runner, which hands planned decode steps to the executor."""

from importlib.metadata import version
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import is_global_first_rank
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.penalties import use_penalty
from vllm.v1.worker.gpu.sample.sampler import Sampler

from vllm_plugin_zero.config import ZeroConfig
from vllm_plugin_zero.engine.attention import attention_blocker
from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.drafters import drafter_blocker, make_drafter
from vllm_plugin_zero.engine.eligibility import config_blocker, first_reason
from vllm_plugin_zero.engine.messages import BurstOutput, BurstPlan, get_plan
from vllm_plugin_zero.engine.pacing import engine_switches
from vllm_plugin_zero.engine.ranks import TensorParallelRanks
from vllm_plugin_zero.engine.self_check import self_check
from vllm_plugin_zero.engine.target import VllmTarget
from vllm_plugin_zero.engine.weights import WeightWatch
from vllm_plugin_zero.executor import SpecStepKind, ZeroOverheadExecutor
from vllm_plugin_zero.executor.burst import Burst
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.executor.stats import Stats
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.stop_sequences import stop_sequences

# Logit bias, penalties and bad words.
_BUILT_IN_LOGITS_PROCESSORS = 3


class PendingBurstOutput(AsyncModelRunnerOutput):
    def __init__(self, request_ids: list[str], burst: Burst) -> None:
        self._request_ids, self._burst = request_ids, burst

    def get_output(self) -> BurstOutput:
        updates, rounds, timing, host_seconds, log, logprobs = self._burst.result()
        if logprobs is not None:
            starts = accumulate((len(update.tokens) for update in updates), initial=0)
            logprobs = LogprobsLists(*logprobs, list(starts))
        return BurstOutput(
            req_ids=self._request_ids,
            sampled_token_ids=[update.tokens for update in updates],
            rounds=[update.rounds for update in updates],
            rounds_run=rounds,
            host_seconds=host_seconds,
            seconds=timing.busy,
            idle_seconds=timing.idle_before,
            log=log,
            logprobs=logprobs,
        )

    def get_kv_connector_output(self) -> None:
        return None


class ZeroModelRunner(GPUModelRunner):
    def __init__(self, vllm_config: VllmConfig, zero_device: Device) -> None:
        super().__init__(vllm_config, zero_device.torch_device)
        self.zero_device = zero_device
        self.switches = engine_switches(vllm_config)
        self.executor: ZeroOverheadExecutor | None = None
        self.blocker: str | None = None  # Why there is no executor, if one was wanted.
        self.stats = Stats()
        self._weights: WeightWatch | None = None
        self._pending: PendingBurstOutput | None = None

    @torch.inference_mode()
    def start_executor(self, device_blocker: str | None = None) -> None:
        """Record the rounds and check them, or find out why not. Needs the KV cache."""
        if not self.switches.overhead or self.executor or self.blocker:
            return
        self.blocker = (
            config_blocker(self.vllm_config) or device_blocker or self._model_blocker()
        )
        if self.blocker is not None:
            return
        target = VllmTarget(self)
        self.executor = ZeroOverheadExecutor(
            ZeroConfig.from_vllm_config(self.vllm_config),
            self.zero_device,
            target,
            make_drafter(self, target, self.zero_device),
            bursts_in_flight=self.vllm_config.max_concurrent_batches,
            batch_sizes=batch_sizes(self.vllm_config),
        )
        ranks, failure = TensorParallelRanks(), "recording failed"
        try:
            self.executor.warm_up(ranks)
            self._weights, failure = WeightWatch(self._models), "self-check failed"
            self_check(self, ranks)
            self.executor.reset()
        except Exception as error:
            logger.warning("vllm-plugin-zero: %s: %s", failure, error, exc_info=True)
            self.blocker = failure
            self._stop_executor()

    def _models(self) -> list[torch.nn.Module]:
        return [m for m in (self.model, self.get_draft_model()) if m is not None]

    def _stop_executor(self) -> None:
        if self.executor is not None:
            self.executor.shutdown()
        if self._weights is not None:
            self._weights.close()
        self.executor = self._weights = None

    def finish_start_up(self) -> None:
        """Forget the warm-up's steps, and say what is active."""
        self.stats = self.executor.stats if self.executor else Stats()
        if is_global_first_rank():
            log = logger.warning if self.blocker else logger.info
            name = f"vllm-plugin-zero {version('vllm-plugin-zero')}"
            log("%s on %s: %s", name, self.device.type, self._describe())

    def _describe(self) -> str:
        if self.executor is None:
            return f"stock steps only ({self.blocker or 'VLLM_ZERO_OVERHEAD is off'})"
        switches = self.switches
        budget = f" within {switches.burst_ms:g} ms" if switches.burst_ms else ""
        kind = "unrecorded" if self.model_config.enforce_eager else "recorded"
        if self.speculative_config is not None:
            budget += f", drafting by {self.speculative_config.method}"
        thread = "off" if switches.no_thread else "on"
        return (
            f"bursts of up to {switches.max_rounds} {kind} rounds{budget}, "
            f"helper thread {thread}"
        )

    def _model_blocker(self) -> str | None:
        return (
            first_reason(
                {
                    "model with its own step logic": (
                        type(self.model_state) is not DefaultModelState
                        or type(self.sampler) is not Sampler
                    ),
                    "custom logits processors": (
                        len(self.sampler.logits_processors) > _BUILT_IN_LOGITS_PROCESSORS
                    ),
                }
            )
            or attention_blocker(self.attn_groups, self.num_speculative_steps)
            or drafter_blocker(self)
        )

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        if self.executor is not None:
            new_requests = scheduler_output.scheduled_new_reqs
            self.executor.queries.admit(map(self._as_query, new_requests))

    def _remove_request(self, req_id: str) -> bool:
        if self.executor is not None:
            self.executor.queries.free(req_id)
        return super()._remove_request(req_id)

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
            has_options=bool(
                params.min_p
                or use_penalty(params)
                or self.sampler.logits_processors[0].use_logit_bias[row]
                or params.bad_words_token_ids
            ),
            num_logprobs=params.logprobs,
        )

    @torch.inference_mode()
    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        plan = get_plan(scheduler_output)
        # Before the fence, so that on a CPU this overlaps the burst that is running.
        if isinstance(plan, BurstPlan):
            self._drop_stale_recordings()
        self.zero_device.fence()
        if self.executor is None or not isinstance(plan, BurstPlan):
            output = super().execute_model(scheduler_output, *args, **kwargs)
            if scheduler_output.num_scheduled_tokens and not kwargs.get("dummy_run"):
                self._count_stock_step(
                    self.blocker or (plan if isinstance(plan, str) else None)
                )
            return output

        # The part of a stock step's bookkeeping that applies to pure decodes.
        self.draft_tokens_handler.begin_step(scheduler_output)
        self.finish_requests(scheduler_output)
        self.update_requests(scheduler_output)
        self.block_tables.apply_staged_writes()
        request_ids = list(scheduler_output.num_scheduled_tokens)
        burst = self.executor.launch(request_ids, plan.rounds, plan.drafts)
        self._pending = PendingBurstOutput(request_ids, burst)
        if self.speculator is not None:
            # Sync scheduling learns from this how many drafts to schedule next.
            batch = SimpleNamespace(req_ids=request_ids, has_structured_output_reqs=False)
            drafts = self.req_states.draft_tokens[:, : plan.drafts]
            self.draft_tokens_handler.set_draft_tokens(batch, drafts)
        return None

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: Any) -> Any:
        if self._pending is not None:
            pending, self._pending = self._pending, None
            return pending
        step = self.execute_model_state
        output = super().sample_tokens(grammar_output)
        if self.executor and self.speculator and step:
            # The next round verifies these drafts, and must know which are filler.
            rows = step.input_batch.idx_mapping
            self.executor.round.publish(rows, step.num_spec_tokens_to_schedule)
        return output

    def _count_stock_step(self, reason: str | None) -> None:
        prefill = self.execute_model_state.input_batch.has_prefill
        with self.stats.lock:
            self.stats.stock_steps += 1
            if prefill:
                self.stats.step_kinds[SpecStepKind.PREFILL.name] += 1
            elif reason is not None:
                self.stats.fallbacks[reason] += 1
        if self.executor is not None:
            self.executor.note_stock_step(prefill)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.zero_device.fence()
        super().reload_weights(*args, **kwargs)

    def _drop_stale_recordings(self) -> None:
        if self.executor and self._weights and self._weights.moved():
            logger.warning(
                "The weights have moved, so the recorded rounds are dropped. "
                "Update weights in place, as with `p.data.copy_(new)`, to keep them."
            )
            self.executor.drain()
            self.executor.recordings.discard()

    def shutdown(self) -> None:
        self._stop_executor()
        super().shutdown()
