"""Requests that the worker makes up and runs itself, unknown to the scheduler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, islice

from vllm import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.extensible_kv_cache import (
    ensure_kv_cache_blocks,
    num_committable_kv_blocks,
)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin_zero.engine.messages import BurstPlan, set_plan


@dataclass
class MadeUpRequest:
    request_id: str
    prompt: list[int]
    params: SamplingParams
    tokens: list[int] = field(default_factory=list)
    # For each token, if the request asks for logprobs: their values by token id.
    logprobs: list[dict[int, float]] = field(default_factory=list)


class MadeUpBatch:
    """Each request has KV blocks for `length` tokens, from block 1 on."""

    def __init__(self, runner: GPUModelRunner, length: int) -> None:
        self._runner = runner
        length = min(
            length + runner.vllm_config.num_lookahead_tokens, runner.max_model_len
        )
        groups = runner.kv_cache_config.kv_cache_groups
        self._blocks_by_group = [cdiv(length, group.block_size) for group in groups]

    @property
    def capacity(self) -> int:
        """The most requests that the KV cache holds."""
        return (num_committable_kv_blocks(self._runner) - 1) // sum(self._blocks_by_group)

    @contextmanager
    def admitted(self, requests: Sequence[MadeUpRequest]) -> Iterator[None]:
        """Prefill the requests. Afterwards the runner is as if they had never come."""
        runner, step, ids = self._runner, SchedulerOutput.make_empty(), count(1)
        used = 1 + len(requests) * sum(self._blocks_by_group)
        growing, free_slots = (
            runner.extensible_kv_cache,
            [*runner.req_states.free_indices],
        )
        committed = growing and growing.num_committed_blocks
        ensure_kv_cache_blocks(runner, used)
        for request in requests:
            step.num_scheduled_tokens[request.request_id] = len(request.prompt)
            step.scheduled_new_reqs.append(
                NewRequestData(
                    req_id=request.request_id,
                    prompt_token_ids=request.prompt,
                    prefill_token_ids=request.prompt,
                    sampling_params=request.params,
                    block_ids=tuple([*islice(ids, n)] for n in self._blocks_by_group),
                    num_computed_tokens=0,
                    mm_features=[],
                    pooling_params=None,
                    lora_request=None,
                )
            )
        try:
            self._run(step, requests)
            yield
        finally:
            # Not as finished requests, from which the suffix drafter would learn.
            for request in requests:
                runner._remove_request(request.request_id)
            runner.req_states.free_indices[:] = free_slots
            for cache in runner.kv_caches:
                cache.unflatten(0, (runner.kv_cache_config.num_blocks, -1))[1:used] = 0
            if growing:
                runner.main_stream.synchronize()
                growing.commit(committed, shrink=True)

    def decode(
        self, requests: Sequence[MadeUpRequest], plan: BurstPlan | None = None
    ) -> None:
        """One stock step that verifies no drafts, or else one burst."""
        step = SchedulerOutput.make_empty()
        cached = step.scheduled_cached_reqs
        for request in requests:
            step.num_scheduled_tokens[request.request_id] = 1
            cached.req_ids.append(request.request_id)
            cached.new_block_ids.append(None)
            cached.num_computed_tokens.append(len(request.prompt + request.tokens) - 1)
            cached.num_output_tokens.append(len(request.tokens))
        if plan is not None:
            set_plan(step, plan)
        self._run(step, requests)

    def _run(self, step: SchedulerOutput, requests: Sequence[MadeUpRequest]) -> None:
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        step.num_spec_tokens_to_schedule = self._runner.num_speculative_steps
        self._runner.execute_model(step)
        output = self._runner.sample_tokens(None).get_output()
        for request in requests:
            index = output.req_ids.index(request.request_id)
            request.tokens += (tokens := output.sampled_token_ids[index])
            if request.params.logprobs is not None:
                ids, values = output.logprobs.slice_request(index, len(tokens))[:2]
                request.logprobs += map(dict, map(zip, ids.tolist(), values.tolist()))
