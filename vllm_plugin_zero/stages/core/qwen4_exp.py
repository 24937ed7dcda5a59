"""Qwen4Exp embeds n-grams, and runs a short convolution over those embeddings."""

from typing import Any

import torch

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts

_CONVOLUTION = "PleShortConvAttentionMetadata"


class NgramContext(VllmStage):
    name = "n-gram context"
    serves = (
        "Qwen4ExpModelState",
        f"{_CONVOLUTION}Builder",
        # Their `update_draft_decode_metadata` works for any number of tokens a row.
        "Qwen4ExpQSANvidiaMetadataBuilder",
        "QSAIndexerMetadataBuilder",
    )

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return getattr(engine.model_state, "uses_ngram_embedding", False)

    @classmethod
    def model_blocker(cls, model: torch.nn.Module) -> str | None:
        kinds = {kind.__name__ for part in model.modules() for kind in type(part).mro()}
        if "Qwen4ExpPLEHostStagedEmbedding" in kinds:
            return "n-gram embeddings that the host stages"
        return None

    def run(self, state: RoundState) -> None:
        starts = state.inputs.positions[:: state.shape.width]
        state.model_inputs |= {
            "query_start_loc": state.inputs.query_start_loc,
            "ngram_context": self._tokens_before(state.batch.rows, starts),
        }
        distinct = {id(each): each for each in state.attention.attn_metadata.values()}
        for metadata in distinct.values():
            if type(metadata).__name__ == _CONVOLUTION:
                self._point(metadata, starts)

    def _tokens_before(self, rows: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        own = self.engine.model_state
        places = starts[:, None] + own.ngram_context_offsets
        tokens = self.requests.token_ids[rows[:, None], places.clamp(min=0)]
        return tokens.masked_fill(places < 0, own.ngram_eos_token_id)

    def _point(self, metadata: Any, starts: torch.Tensor) -> None:
        """Copy the blocks that `RecurrentState` found to the convolution's own fields."""
        blocks = metadata.state_indices_tensor_d[:, 0].contiguous()
        if metadata.num_spec_decodes:
            metadata.spec_state_indices_tensor = blocks
            metadata.spec_query_start_loc = metadata.query_start_loc_d
        else:
            metadata.state_indices_tensor = blocks
            metadata.has_initial_states_d = starts > 0
