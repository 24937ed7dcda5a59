"""The served model's forward pass and logits."""

import torch
from vllm.forward_context import set_forward_context

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage


class Forward(VllmStage):
    name = "forward"
    serves = ("DefaultModelState",)

    def run(self, state: RoundState) -> None:
        engine = self.engine
        with set_forward_context(
            state.attention.attn_metadata,
            engine.config,
            num_tokens=state.shape.tokens,
            slot_mapping=state.attention.slot_mappings,
            is_padding=state.inputs.is_padding,
        ):
            output = engine.model(**state.model_inputs)
        state.hidden, state.aux_hidden = (
            output if engine.returns_aux_hidden else (output, None)
        )
        logits = engine.model_state.compute_sample_logits(state.hidden)
        if engine.masked_token_ids is not None:
            logits.index_fill_(-1, engine.masked_token_ids, -torch.inf)
        state.raw_logits = state.logits = logits
