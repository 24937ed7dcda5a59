"""Drafters that run their model once for each proposal."""

import torch
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.standalone_ar import speculator as standalone
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as dependent

from vllm_plugin_zero.executor import SpecStepKind
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.attention import fresh
from vllm_plugin_zero.stages.drafters.base import ModelDrafter
from vllm_plugin_zero.upstream import speculator as passes

# A pass's token count, and its attention metadata and slot mappings.
FirstPass = tuple[int, AttentionState]


class AutoregressiveDrafter(ModelDrafter):
    one_pass = False

    def set_up(self) -> None:
        super().set_up()
        self._decode_attention = self.own_attention()

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        self._decode_attention.plan(shape.batch_size, 1)

    def num_proposals(self, shape: RoundShape) -> int:
        # The first pass is never skipped: it keeps the draft's KV cache whole.
        return max(shape.drafts, 1)

    def propose(self, state: RoundState, scored: InputBatch) -> None:
        speculator, (size, drafts, _) = self.speculator, state.shape
        live_rows, step = state.context.accepted_seq_ids, state.context.num_proposals - 1
        speculator.current_draft_step.fill_(step)
        if state.context.step_kind == SpecStepKind.FIRST_PROPOSAL:
            seeds = self.queries.seeds
            passes.load_sampling_state(speculator, live_rows, self.temperature, seeds)
            first = self._load_first_pass(state, scored)
            passes.run_first_pass(speculator, size, *first)
            return

        if step == 1:
            passes.begin_decode_passes(speculator, scored, state.batch.num_rejected)
        # Gemma 4's head reads the target's KV cache, and stays at one position.
        if step == 1 or speculator.advance_draft_positions:
            positions = speculator.input_buffers.positions
            self._attention = self._decode_attention.refresh(live_rows, positions, 1)
        passes.run_decode_pass(speculator, size, self._attention, drafts)
        if step == drafts - 1:
            speculator.on_multi_step_decode_end(size)

    def _load_first_pass(self, state: RoundState, scored: InputBatch) -> FirstPass:
        """Fill the inputs from the accepted tokens."""
        raise NotImplementedError


class DraftModelDrafter(AutoregressiveDrafter):
    """A separate model, whose first pass also takes the newly sampled token."""

    def set_up(self) -> None:
        super().set_up()
        self._first_attention = self.own_attention(self.speculator.expanded_slot_mappings)

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        self._first_attention.plan(shape.batch_size, shape.width + 1)

    def _load_first_pass(self, state: RoundState, scored: InputBatch) -> FirstPass:
        speculator = self.speculator
        tokens = standalone.prepare_prefill_inputs(
            input_buffers=speculator.input_buffers,
            input_batch=scored,
            last_sampled=self.requests.last_sampled,
            num_rejected=state.batch.num_rejected,
            expanded_input_ids=speculator.expanded_input_ids,
            expanded_positions=speculator.expanded_positions,
            last_token_indices=speculator.last_token_indices,
            max_num_reqs=speculator.max_num_reqs,
            max_model_len=speculator.max_model_len,
        )
        return tokens, self._first_attention.refresh(
            state.context.accepted_seq_ids,
            speculator.expanded_positions,
            tokens // scored.num_reqs,
        )


class EagleDrafter(AutoregressiveDrafter):
    """EAGLE, EAGLE-3 or MTP: a head on the target's hidden states and metadata."""

    def _load_first_pass(self, state: RoundState, scored: InputBatch) -> FirstPass:
        speculator = self.speculator
        if state.aux_hidden:
            aux_hidden = torch.cat(state.aux_hidden, dim=-1)
            hidden = speculator.model.combine_hidden_states(aux_hidden)
        else:
            hidden = self.target_hidden(state)
        speculator.hidden_states[: scored.num_tokens].copy_(hidden)
        dependent.prepare_prefill_inputs(
            speculator.last_token_indices,
            speculator.current_draft_step,
            speculator.input_buffers,
            scored,
            state.context.accepted_lens,
            state.batch.num_rejected,
            self.requests.last_sampled,
            self.parts.next_prefill_tokens,
            speculator.max_num_reqs,
        )
        return scored.num_tokens, fresh(state.attention)
