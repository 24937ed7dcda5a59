"""MTP heads with a module for each draft, all of which read the same positions."""

from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import (
    pad_trailing_draft_slots,
)

from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.drafters.base import ModelDrafter
from vllm_plugin_zero.upstream import speculator as passes


class MultiModuleDrafter(ModelDrafter):
    def set_up(self) -> None:
        super().set_up()
        self._attention = self.own_attention()

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        self._attention.plan(shape.batch_size, shape.width)

    def propose(self, state: RoundState, scored: InputBatch) -> None:
        speculator, shape, live_rows = self.speculator, state.shape, state.batch.live_rows
        size = shape.batch_size
        buffers, seeds = speculator.input_buffers, self.queries.seeds
        # A finished request has row -1, so it does not overwrite the cached inputs.
        passes.load_sampling_state(speculator, live_rows, self.temperature, seeds)
        buffers.query_start_loc[: size + 1].copy_(scored.query_start_loc[: size + 1])
        passes.load_module_inputs(
            speculator,
            self.target_hidden(state),
            scored,
            state.context.accepted_lens,
            state.batch.num_rejected,
            self.requests.last_sampled,
            self.parts.next_prefill_tokens,
        )
        attention = self._attention.refresh(live_rows, buffers.positions, shape.width)
        pad_trailing_draft_slots(
            self.engine.block_tables.slot_mappings[:, : shape.tokens],
            buffers.query_start_loc,
            speculator.last_token_indices,
            size,
        )
        passes.run_modules(speculator, size, shape.tokens, attention)
