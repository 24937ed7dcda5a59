"""A multimodal model takes embeddings, also for the text that it generates."""

from vllm.model_executor.models.interfaces import requires_raw_input_tokens

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Runner, VllmStage


class Embeddings(VllmStage):
    name = "embeddings"

    @classmethod
    def applies(cls, runner: Runner) -> bool:
        return runner.uses_inputs_embeds

    def run(self, state: RoundState) -> None:
        inputs, embed = state.model_inputs, self.runner.model_state.dummy_inputs_embeds
        inputs["inputs_embeds"] = embed(state.shape.tokens, inputs["input_ids"])
        if not requires_raw_input_tokens(self.runner.model):
            inputs["input_ids"] = None
