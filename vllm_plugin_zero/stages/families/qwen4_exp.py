"""Qwen4Exp embeds n-grams, and runs a short convolution over those embeddings."""

from typing import Any

import torch

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.families import FamilyStage

_CONVOLUTION = "PleShortConvAttentionMetadata"


class NgramContext(FamilyStage):
    name = "n-gram context"
    serves = (
        "Qwen4ExpModelState",
        f"{_CONVOLUTION}Builder",
        # Their own refresh holds for any number of tokens a row.
        "Qwen4ExpQSANvidiaMetadataBuilder",
        "QSAIndexerMetadataBuilder",
    )

    @classmethod
    def model_blocker(cls, model: torch.nn.Module) -> str | None:
        kinds = {kind.__name__ for part in model.modules() for kind in type(part).mro()}
        if "Qwen4ExpPLEHostStagedEmbedding" in kinds:
            return "n-gram embeddings that the host stages"
        return None

    def run(self, state: RoundState) -> None:
        if not self.runner.model_state.uses_ngram_embedding:
            return
        size, inputs = state.shape.batch_size, self.workspace.inputs
        starts = inputs.positions[: state.shape.tokens : state.shape.width]
        state.model_inputs |= {
            "query_start_loc": inputs.query_start_loc[: size + 1],
            "ngram_context": self._tokens_before(state.batch.rows, starts),
        }
        distinct = {id(each): each for each in state.attention.attn_metadata.values()}
        for metadata in distinct.values():
            if type(metadata).__name__ == _CONVOLUTION:
                self._point(metadata, starts)

    def _tokens_before(self, rows: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
        own = self.runner.model_state
        places = starts[:, None] + own.ngram_context_offsets
        tokens = self.workspace.requests.token_ids[rows[:, None], places.clamp(min=0)]
        return tokens.masked_fill(places < 0, own.ngram_eos_token_id)

    def _point(self, metadata: Any, starts: torch.Tensor) -> None:
        """The convolution has its own names for what `RecurrentState` has found."""
        blocks = metadata.state_indices_tensor_d[:, 0].contiguous()
        if metadata.num_spec_decodes:
            metadata.spec_state_indices_tensor = blocks
            metadata.spec_query_start_loc = metadata.query_start_loc_d
        else:
            metadata.state_indices_tensor = blocks
            metadata.has_initial_states_d = starts > 0
