"""The served model's forward pass and logits."""

import torch
from vllm.forward_context import set_forward_context

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage


class Forward(VllmStage):
    name = "forward"
    serves = ("DefaultModelState",)

    def run(self, state: RoundState) -> None:
        runner, inputs, shape = self.runner, self.workspace.inputs, state.shape
        with set_forward_context(
            state.attention.attn_metadata,
            runner.vllm_config,
            num_tokens=shape.tokens,
            slot_mapping=state.attention.slot_mappings,
            is_padding=inputs.is_padding[: shape.tokens],
        ):
            output = runner.model(**state.model_inputs)
        state.hidden, state.aux_hidden = (
            output if runner.use_aux_hidden_state_outputs else (output, None)
        )
        logits = runner.model_state.compute_sample_logits(state.hidden)
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, -torch.inf)
        state.raw_logits = state.logits = logits
