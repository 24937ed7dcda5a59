"""Tells a model's recurrent layers which blocks hold each request's state.

With K drafts, a layer saves its state after each of the K+1 tokens, and the next round
starts from the one after the last token that was kept. A finished or padding request
gets the null block, which the kernels skip. With prefix caching, a state is copied on to
its next block when the request reaches that.
"""

from typing import Any

import torch
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID
from vllm.v1.kv_cache_interface import MambaSpec

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.attention import each_group
from vllm_plugin_zero.stages.core.base import BatchStage, Runner, VllmStage


class RecurrentState(BatchStage):
    name = "recurrent state"
    serves = (
        "MambaHybridModelState",
        "CpuRecurrentMetadataBuilder",
        "GDNAttentionMetadataBuilder",
        "KimiK3KDAMetadataBuilder",
        "Mamba2AttentionMetadataBuilder",
        "ShortConvAttentionMetadataBuilder",
    )

    @classmethod
    def applies(cls, runner: Runner) -> bool:
        return runner.model_config.is_hybrid or runner.model_config.is_attention_free

    def set_up(self) -> None:
        super().set_up()
        self._accepted = torch.ones_like(self.workspace.batch.num_rejected)
        shape = len(self._accepted), self.workspace.requests.num_drafts + 1
        self._groups = [
            (group, self._accepted.new_full(shape, NULL_BLOCK_ID))
            for group in each_group(self.runner.attn_groups)
            if isinstance(group.kv_cache_spec, MambaSpec)
        ]

    def run(self, state: RoundState) -> None:
        runner, workspace = self.runner, self.workspace
        live_rows, size = state.batch.live_rows, state.shape.batch_size
        batch = self.input_batch(state.shape, live_rows)
        runner.model_state.preprocess_state(
            batch, None, runner.kv_cache_config, workspace.requests.num_computed
        )
        for group, blocks in self._groups:
            workspace.device.kernels("recurrent_state").find_states(
                live_rows,
                workspace.inputs.seq_lens,
                runner.block_tables.input_block_tables[group.kv_cache_group_id],
                group.kv_cache_spec.block_size,
                runner.model_state.num_accepted_tokens_gpu,
                blocks,
                self._accepted,
            )
            self._point(
                state.attention.attn_metadata[group.layer_names[0]], blocks[:size]
            )

    def _point(self, metadata: Any, blocks: torch.Tensor) -> None:
        """The round has this metadata to itself. Each backend has its own names."""
        size, speculates = len(blocks), blocks.shape[1] > 1
        starts = self.workspace.inputs.query_start_loc[: size + 1]
        if speculates:
            metadata.num_accepted_tokens = self._accepted[:size]
        if hasattr(metadata, "state_indices_tensor_d"):
            metadata.state_indices_tensor_d = blocks
            if speculates:
                metadata.query_start_loc_d = starts
        elif speculates:
            metadata.spec_state_indices_tensor = blocks
            metadata.spec_query_start_loc = starts
        else:
            metadata.non_spec_state_indices_tensor = blocks[:, 0]
            metadata.non_spec_query_start_loc = starts


class KeptState(VllmStage):
    """Notes which of the K+1 states counts, and saves any at a block's end."""

    name = "kept state"

    @classmethod
    def applies(cls, runner: Runner) -> bool:
        return RecurrentState.applies(runner) and runner.num_speculative_steps > 0

    def run(self, state: RoundState) -> None:
        self.runner.model_state.postprocess_state(
            state.batch.live_rows,
            state.verdict.lens,
            self.workspace.requests.num_computed,
        )
