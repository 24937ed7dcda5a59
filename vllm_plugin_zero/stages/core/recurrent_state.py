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
from vllm_plugin_zero.stages.core.base import BatchStage, VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts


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
    def applies(cls, engine: EngineParts) -> bool:
        model = engine.config.model_config
        return model.is_hybrid or model.is_attention_free

    def set_up(self) -> None:
        super().set_up()
        self._accepted = torch.ones_like(self.workspace.batch.num_rejected)
        shape = len(self._accepted), self.engine.most_drafts + 1
        self._groups = [
            (group, self._accepted.new_full(shape, NULL_BLOCK_ID))
            for group in each_group(self.engine.attn_groups)
            if isinstance(group.kv_cache_spec, MambaSpec)
        ]

    def run(self, state: RoundState) -> None:
        engine, live_rows = self.engine, state.batch.live_rows
        batch = self.input_batch(state.shape, live_rows)
        engine.model_state.preprocess_state(
            batch, None, engine.kv_cache_config, self.requests.num_computed
        )
        for group, blocks in self._groups:
            table = engine.block_tables.input_block_tables[group.kv_cache_group_id]
            self.kernels("recurrent_state").find_states[(len(live_rows),)](
                live_rows,
                state.inputs.seq_lens,
                table,
                table.stride(0),
                group.kv_cache_spec.block_size,
                engine.model_state.num_accepted_tokens_gpu,
                blocks,
                self._accepted,
                blocks.shape[1],
            )
            metadata = state.attention.attn_metadata[group.layer_names[0]]
            self._point(metadata, blocks[: len(live_rows)], state.inputs.query_start_loc)

    def _point(self, metadata: Any, blocks: torch.Tensor, starts: torch.Tensor) -> None:
        """Edit the round's own copy of the metadata, whose fields vary by backend."""
        if speculates := self.engine.most_drafts > 0:
            metadata.num_accepted_tokens = self._accepted[: len(blocks)]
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
    """Notes which of the K+1 states to go on from, and caches one at a block's end."""

    name = "kept state"

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return RecurrentState.applies(engine) and engine.most_drafts > 0

    def run(self, state: RoundState) -> None:
        self.engine.model_state.postprocess_state(
            state.batch.live_rows, state.verdict.lens, self.requests.num_computed
        )
