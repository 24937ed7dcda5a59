"""Tells a hybrid model's recurrent layers which block holds each request's state.

A finished or padding request gets the null block, which their kernels skip. With prefix
caching, a state is copied on to its next block when the request reaches that.
"""

import torch
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.attention import each_group
from vllm_plugin_zero.stages.base import BatchStage, Runner


class RecurrentState(BatchStage):
    name = "recurrent state"

    @classmethod
    def applies(cls, runner: Runner) -> bool:
        return runner.model_config.is_hybrid

    def set_up(self) -> None:
        super().set_up()
        members = self.workspace.batch.members
        self._groups = [
            (group, torch.full_like(members, NULL_BLOCK_ID, dtype=torch.int32))
            for group in each_group(self.runner.attn_groups)
            if isinstance(group.kv_cache_spec, MambaSpec)
        ]

    def run(self, state: RoundState) -> None:
        runner, inputs, live_rows = (
            self.runner,
            self.workspace.inputs,
            state.batch.live_rows,
        )
        size = state.shape.batch_size
        starts = inputs.query_start_loc[: size + 1]
        batch = self.input_batch(state.shape, live_rows)
        runner.model_state.preprocess_state(
            batch, None, runner.kv_cache_config, self.workspace.requests.num_computed
        )
        for group, blocks in self._groups:
            table = runner.block_tables.input_block_tables[group.kv_cache_group_id]
            self.workspace.device.kernels("recurrent_state").find_states(
                live_rows, inputs.seq_lens, table, group.kv_cache_spec.block_size, blocks
            )
            # The round has this metadata to itself. Each backend has its own names.
            metadata = state.attention.attn_metadata[group.layer_names[0]]
            if hasattr(metadata, "state_indices_tensor_d"):
                metadata.state_indices_tensor_d = blocks[:size, None]
            else:
                metadata.non_spec_state_indices_tensor = blocks[:size]
                metadata.non_spec_query_start_loc = starts
