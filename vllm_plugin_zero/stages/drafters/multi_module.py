"""MTP heads with a module for each draft, all of which read the same positions."""

from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import (
    pad_trailing_draft_slots,
)
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.attention import StaticAttention
from vllm_plugin_zero.stages.drafters.base import ModelDrafter
from vllm_plugin_zero.upstream import speculator as passes


class MultiModuleDrafter(ModelDrafter):
    def set_up(self) -> None:
        super().set_up()
        buffers, groups = self.speculator.input_buffers, self.speculator.attn_groups
        self._attention = StaticAttention(self.runner, buffers, groups)

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        self._attention.plan(shape.batch_size, shape.width)

    def propose(self, state: RoundState) -> None:
        speculator, shape, live_rows = self.speculator, state.shape, state.batch.live_rows
        scored, size = self.input_batch(shape, state.batch.rows), shape.batch_size
        buffers, seeds = speculator.input_buffers, self.queries.seeds
        with self.runner.draft_context():
            # With a row of -1, a finished request leaves the cache of inputs alone.
            passes.load_sampling_state(speculator, live_rows, self.temperature, seeds)
            buffers.query_start_loc[: size + 1].copy_(scored.query_start_loc[: size + 1])
            passes.load_module_inputs(
                speculator,
                get_drafter_hidden_states(self.runner.model, state.hidden),
                scored,
                state.context.accepted_lens,
                state.batch.num_rejected,
                self.runner.req_states,
            )
            attention = self._attention.refresh(live_rows, buffers.positions, shape.width)
            pad_trailing_draft_slots(
                self.runner.block_tables.slot_mappings[:, : shape.tokens],
                buffers.query_start_loc,
                speculator.last_token_indices,
                size,
            )
            passes.run_modules(speculator, size, shape.tokens, attention)
