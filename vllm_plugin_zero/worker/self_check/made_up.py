"""Requests that the worker makes up and runs itself, unknown to the scheduler."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any

import numpy as np
from vllm import PoolingParams, SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, MambaManager
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.worker.extensible_kv_cache import (
    ensure_kv_cache_blocks,
    num_committable_kv_blocks,
)

from vllm_plugin_zero.engine.messages import StepPlan, ZeroOutput, set_plan
from vllm_plugin_zero.stages.core.base import Trial
from vllm_plugin_zero.upstream.runner import BaseRunner


def new_request(
    request_id: str, prompt: list[int], blocks: tuple[list[int], ...], params: Any
) -> NewRequestData:
    both = (None, params) if isinstance(params, PoolingParams) else (params, None)
    return NewRequestData.from_request(Request(request_id, prompt, *both), blocks, prompt)


def prefill_step(runner: BaseRunner, requests: list[NewRequestData]) -> SchedulerOutput:
    step = _step(
        runner, {r.req_id: r.prompt_len - r.num_computed_tokens for r in requests}
    )
    step.scheduled_new_reqs = requests
    return step


def decode_step(
    runner: BaseRunner, computed: dict[str, int], drafts: int = 0
) -> SchedulerOutput:
    """`computed` gives each request's tokens in the KV cache."""
    step = _step(runner, dict.fromkeys(computed, drafts + 1))
    cached = step.scheduled_cached_reqs
    cached.req_ids, cached.num_computed_tokens = [*computed], [*computed.values()]
    cached.new_block_ids = [None] * len(computed)
    cached.num_output_tokens = [1] * len(computed)
    if drafts:
        step.scheduled_spec_decode_tokens = {name: [0] * drafts for name in computed}
    return step


def _step(runner: BaseRunner, scheduled: dict[str, int]) -> SchedulerOutput:
    step = SchedulerOutput.make_empty()
    step.num_scheduled_tokens = scheduled
    step.total_num_scheduled_tokens = sum(scheduled.values())
    step.num_spec_tokens_to_schedule = runner.vllm_config.num_scheduled_spec_tokens
    return step


@dataclass
class MadeUpRequest:
    request_id: str
    prompt: list[int]
    params: SamplingParams
    trial: Trial
    least_tokens: int = 0  # That rounds must yield, if its drafts are known to be right.
    tokens: list[int] = field(default_factory=list)
    # For each token, if the request asks for logprobs: their values by token id.
    logprobs: list[dict[int, float]] = field(default_factory=list)
    # If the engine returns them: each token's mask, and each decode step's first experts.
    masks: list[list[int]] = field(default_factory=list)
    experts: list[np.ndarray] = field(default_factory=list)
    drafts: list[int] = field(default_factory=list)  # After its last token.


class MadeUpBatch:
    """Each request has KV blocks for `length` tokens, from block 1 on."""

    def __init__(self, runner: BaseRunner, length: int, keeps_drafts: bool) -> None:
        self._runner, self._keeps_drafts = runner, keeps_drafts
        length = min(
            length + runner.vllm_config.num_lookahead_tokens, runner.max_model_len
        )
        groups = runner.kv_cache_config.kv_cache_groups
        self._blocks_by_group = [cdiv(length, group.block_size) for group in groups]
        for index, group in enumerate(groups):
            if issubclass(group.manager_cls, MambaManager):  # A state for each draft.
                self._blocks_by_group[index] += runner.num_speculative_steps
            elif issubclass(group.manager_cls, CircularBufferManager):
                self._blocks_by_group[index] = 1

    @property
    def capacity(self) -> int:
        """The most requests that the KV cache holds."""
        return (num_committable_kv_blocks(self._runner) - 1) // sum(self._blocks_by_group)

    @contextmanager
    def admitted(self, requests: Sequence[MadeUpRequest]) -> Iterator[None]:
        """Prefill the requests. Afterwards the runner is as if they had never come."""
        runner, states, ids = self._runner, self._runner.req_states, count(1)
        used = 1 + len(requests) * sum(self._blocks_by_group)
        growing, free_slots = runner.extensible_kv_cache, [*states.free_indices]
        committed = growing and growing.num_committed_blocks
        ensure_kv_cache_blocks(runner, used)
        self._clear_blocks(used)  # vLLM's warm-up may have written them.
        new = [
            replace(
                new_request(r.request_id, r.prompt, self._take_blocks(ids), r.params),
                num_computed_tokens=r.trial.skipped,
                lora_request=r.trial.adapter,
            )
            for r in requests
        ]
        runner.kv_connector.set_disabled(True)
        try:
            self._run(prefill_step(runner, new), requests)
            yield
            for request in requests if self._keeps_drafts else ():
                row = states.req_id_to_index[request.request_id]
                request.drafts = states.draft_tokens[row].tolist()
        finally:
            # Do not report them as finished, or the suffix drafter would learn from them.
            for request in requests:
                runner.remove_request(request.request_id)
            states.free_indices[:] = free_slots
            runner.kv_connector.set_disabled(False)
            self._clear_blocks(used)
            if growing:
                runner.main_stream.synchronize()
                growing.commit(committed, shrink=True)

    def decode(self, requests: Sequence[MadeUpRequest], plan: StepPlan) -> None:
        """One burst. With no rounds, one stock step that verifies no drafts."""
        computed = {r.request_id: len(r.prompt + r.tokens) - 1 for r in requests}
        set_plan(step := decode_step(self._runner, computed), plan)
        self._run(step, requests)

    def _clear_blocks(self, end: int) -> None:
        for cache in self._runner.kv_caches:
            cache.unflatten(0, (self._runner.kv_cache_config.num_blocks, -1))[1:end] = 0

    def _masks(self, requests: Sequence[MadeUpRequest]) -> GrammarOutput | None:
        """A stock step's masks, for the requests with a made-up grammar."""
        allowed = {
            r.request_id: r.trial.next_token((r.prompt + r.tokens)[-1])
            for r in requests
            if r.trial.next_token is not None
        }
        runner = self._runner
        shape = len(allowed), runner.decode_query_len, cdiv(runner.vocab_size, 32)
        masks = np.zeros(shape, np.uint32)
        for mask, token in zip(masks, allowed.values(), strict=True):
            mask[:, token // 32] = 1 << token % 32
        masks = masks.view(np.int32).reshape(-1, shape[2])
        return GrammarOutput([*allowed], masks) if allowed else None

    def _take_blocks(self, ids: Iterator[int]) -> tuple[list[int], ...]:
        return tuple([*islice(ids, blocks)] for blocks in self._blocks_by_group)

    def _first_experts(self, output: ModelRunnerOutput, index: int) -> np.ndarray:
        if isinstance(output, ZeroOutput) and output.routed_experts is not None:
            return output.routed_experts[sum(map(len, output.sampled_token_ids[:index]))]
        return self._runner.routed_experts(index + 1)[index].cpu().numpy()

    def _run(self, step: SchedulerOutput, requests: Sequence[MadeUpRequest]) -> None:
        self._runner.execute_model(step)
        output = self._runner.sample_tokens(self._masks(requests)).get_output()
        for request in requests:
            index = output.req_ids.index(request.request_id)
            request.tokens += (tokens := output.sampled_token_ids[index])
            if output.sampling_masks is not None:
                masks = output.sampling_masks.slice_request(index, len(tokens))
                request.masks += masks.to_nested_list()
            if self._runner.aux_output_connector and not step.scheduled_new_reqs:
                request.experts.append(self._first_experts(output, index))
            if request.params.num_logprobs is not None:
                ids, values = output.logprobs.slice_request(index, len(tokens))[:2]
                # A row is as wide as the batch's widest, and the rest is padding.
                own = np.s_[:, : 1 + request.params.num_logprobs]
                rows = ids[own].tolist(), values[own].tolist()
                request.logprobs += map(dict, map(zip, *rows))
