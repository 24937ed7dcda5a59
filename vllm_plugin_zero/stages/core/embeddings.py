"""A multimodal model takes embeddings, also for the text that it generates."""

from vllm.model_executor.models.interfaces import requires_raw_input_tokens

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts


class Embeddings(VllmStage):
    name = "embeddings"

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.takes_embeddings

    def run(self, state: RoundState) -> None:
        inputs, embed = state.model_inputs, self.engine.model_state.dummy_inputs_embeds
        inputs["inputs_embeds"] = embed(state.shape.tokens, inputs["input_ids"])
        if not requires_raw_input_tokens(self.engine.model):
            inputs["input_ids"] = None
