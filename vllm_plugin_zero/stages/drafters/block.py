"""DFlash, DSpark and their kin, which draft a whole block of tokens in one pass.

The target's hidden states become the draft's keys and values. The pass then reads the
newest token, followed by a mask token for each draft.
"""

from vllm.v1.worker.gpu.cudagraph_utils import AttentionState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import prepare_dflash_inputs

from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.attention import fresh, only_decodes, update_metadata
from vllm_plugin_zero.stages.drafters.base import ModelDrafter
from vllm_plugin_zero.upstream import speculator as passes


class BlockDrafter(ModelDrafter):
    def set_up(self) -> None:
        super().set_up()
        self._attention: dict[int, AttentionState] = {}

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        if (size := shape.batch_size) not in self._attention:
            self._attention[size] = only_decodes(passes.plan_block(self.speculator, size))

    def propose(self, state: RoundState, scored: InputBatch) -> None:
        speculator, size = self.speculator, state.shape.batch_size
        hidden = self.target_hidden(state)
        for index in range(len(speculator.draft_kv_cache_group_ids)):
            self._prepare(state, scored, index)
        passes.store_context(
            speculator, scored, hidden, state.aux_hidden, state.batch.num_rejected
        )
        attention = fresh(self._attention[size])
        buffers, groups = speculator.input_buffers, speculator.attn_groups
        width = speculator.num_query_per_req
        update_metadata(self.engine, buffers, groups, attention, size, width)
        passes.run_block_pass(speculator, size, attention)

    def _prepare(self, state: RoundState, scored: InputBatch, index: int) -> None:
        """The inputs of the pass, and the slots in one of the draft's KV groups."""
        own, tables = self.speculator, self.engine.block_tables
        group_id = own.draft_kv_cache_group_ids[index]
        group, block_size = own.attn_groups[group_id][0], tables.block_sizes[group_id]
        stride = (group.kernel_block_stride or 0) * (group.kernel_block_size or 0)
        query_slots = tables.slot_mappings[group_id]
        context_slots = passes.context_slots(own)[index]
        prepare_dflash_inputs(
            input_buffers=own.input_buffers,
            query_slot_mapping=query_slots,
            context_positions=own.context_positions,
            context_slot_mapping=context_slots,
            sample_indices=own.sample_indices,
            sample_pos=own.sample_pos,
            sample_idx_mapping=own.sample_idx_mapping,
            temperature=own.temperature,
            seeds=own.seeds,
            input_batch=scored,
            num_sampled=state.context.accepted_lens,
            num_rejected=state.batch.num_rejected,
            last_sampled=self.requests.last_sampled,
            next_prefill_tokens=self.parts.next_prefill_tokens,
            input_temperature=self.temperature,
            input_seeds=self.queries.seeds,
            block_table=tables.input_block_tables[group_id],
            block_size=block_size,
            block_stride=stride or block_size,
            cp_rank=0,
            cp_size=1,
            cp_interleave=1,
            parallel_drafting_token_id=own.parallel_drafting_token_id,
            num_query_per_req=own.num_query_per_req,
            num_speculative_steps=own.num_speculative_steps,
            max_num_reqs=own.max_num_reqs,
            max_num_tokens=own.max_num_tokens,
            max_model_len=own.max_model_len,
            sample_from_anchor=own.sample_from_anchor,
        )
        # That kernel cannot skip a request. A finished one is at position 0, and would
        # overwrite its prompt's keys, which other requests may share.
        rows = state.batch.live_rows
        void = self.kernels("drafter").void_finished[(len(rows),)]
        void(rows, context_slots, state.shape.width)
        void(rows, query_slots, own.num_query_per_req)
        void(rows, own.sample_idx_mapping, own.num_speculative_steps)
