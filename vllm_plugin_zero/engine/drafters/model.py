"""Drafters that run a model of their own, one pass for each proposal.

`Speculator.propose` builds metadata on the host and replays graphs of its own, so
rounds call the passes that those graphs hold.
"""

from abc import ABC, abstractmethod

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState, BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.standalone_ar import speculator as standalone
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as dependent
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_plugin_zero.engine.attention import StaticAttention, map_block_tables
from vllm_plugin_zero.engine.drafters.base import SpeculatorDrafter
from vllm_plugin_zero.engine.target import VllmTarget
from vllm_plugin_zero.executor import (
    QueryManager,
    SpecStepKind,
    ZeroOverheadSpecContext,
)
from vllm_plugin_zero.executor.buffers import Batch
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.shapes import RoundShape

_EAGER = CUDAGraphMode.NONE


class ModelDrafter(SpeculatorDrafter, ABC):
    def __init__(
        self, runner: GPUModelRunner, target: VllmTarget, device: Device
    ) -> None:
        super().__init__(runner, target, device)
        buffers, groups = self.speculator.input_buffers, self.speculator.attn_groups
        self._decode_attention = StaticAttention(runner, buffers, groups)

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        self._decode_attention.plan(shape.rows, 1)

    def load_batch(self) -> None:
        map_block_tables(self.runner.block_tables, self.speculator.attn_groups)

    def num_proposals(self, shape: RoundShape) -> int:
        # The first pass is never skipped: it keeps the draft's KV cache whole.
        return max(shape.drafts, 1)

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, None]:
        return self.speculator.draft_tokens, None

    def propose(
        self,
        context: ZeroOverheadSpecContext,
        batch: Batch,
        queries: QueryManager,
        shape: RoundShape,
    ) -> None:
        speculator, rows = self.speculator, shape.rows
        scored, live_rows = self.input_batch(batch, shape), context.accepted_seq_ids
        rejected, step = batch.num_rejected[:rows], context.num_proposals - 1
        with self.runner.draft_context():
            speculator.current_draft_step.fill_(step)
            if context.step_kind == SpecStepKind.FIRST_PROPOSAL:
                speculator._copy_request_inputs(
                    rows, live_rows, queries.temperature, queries.seeds
                )
                tokens, attention = self._load_first_pass(context, scored, rejected)
                speculator.on_prefill_begin(rows)
                speculator._prefill(rows, tokens, *attention, None, _EAGER)
                speculator.on_prefill_end(rows)
                return

            if step == 1:
                padded = BatchExecutionDescriptor(_EAGER, num_tokens=rows, num_reqs=rows)
                speculator._prepare_decode_inputs(scored, rejected, rows, False, padded)
                speculator.on_multi_step_decode_begin(rows)
            positions = speculator.input_buffers.positions
            attention = self._decode_attention.refresh(live_rows, positions, 1)
            speculator._decode(rows, rows, *attention, None, _EAGER, shape.drafts)
            if step == shape.drafts - 1:
                speculator.on_multi_step_decode_end(rows)

    @abstractmethod
    def _load_first_pass(
        self, context: ZeroOverheadSpecContext, scored: InputBatch, rejected: torch.Tensor
    ) -> tuple[int, AttentionState]:
        """Fill the inputs from the accepted tokens. Returns the pass's token count."""


class DraftModelDrafter(ModelDrafter):
    """A separate model, whose first pass also takes the newly sampled token."""

    def __init__(
        self, runner: GPUModelRunner, target: VllmTarget, device: Device
    ) -> None:
        super().__init__(runner, target, device)
        own = self.speculator
        self._first_attention = StaticAttention(
            runner, own.input_buffers, own.attn_groups, own.expanded_slot_mappings
        )

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        self._first_attention.plan(shape.rows, shape.width + 1)

    def _load_first_pass(
        self, context: ZeroOverheadSpecContext, scored: InputBatch, rejected: torch.Tensor
    ) -> tuple[int, AttentionState]:
        speculator = self.speculator
        tokens = standalone.prepare_prefill_inputs(
            input_buffers=speculator.input_buffers,
            input_batch=scored,
            last_sampled=self.target.requests.last_sampled,
            num_rejected=rejected,
            expanded_input_ids=speculator.expanded_input_ids,
            expanded_positions=speculator.expanded_positions,
            last_token_indices=speculator.last_token_indices,
            max_num_reqs=speculator.max_num_reqs,
            max_model_len=speculator.max_model_len,
        )
        return tokens, self._first_attention.refresh(
            context.accepted_seq_ids,
            speculator.expanded_positions,
            tokens // scored.num_reqs,
        )


class EagleDrafter(ModelDrafter):
    """EAGLE, EAGLE-3 or MTP: a head on the target's hidden states and metadata."""

    def _load_first_pass(
        self, context: ZeroOverheadSpecContext, scored: InputBatch, rejected: torch.Tensor
    ) -> tuple[int, AttentionState]:
        speculator, (hidden, aux_hidden, attention) = (
            self.speculator,
            self.target.last_pass,
        )
        if aux_hidden:
            hidden = speculator.model.combine_hidden_states(torch.cat(aux_hidden, dim=-1))
        else:
            hidden = get_drafter_hidden_states(self.runner.model, hidden)
        speculator.hidden_states[: scored.num_tokens].copy_(hidden)
        dependent.prepare_prefill_inputs(
            speculator.last_token_indices,
            speculator.current_draft_step,
            speculator.input_buffers,
            scored,
            context.accepted_lens,
            rejected,
            self.target.requests.last_sampled,
            self.runner.req_states.next_prefill_tokens,
            speculator.max_num_reqs,
        )
        return scored.num_tokens, attention
