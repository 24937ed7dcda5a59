"""Fills the model's inputs from each request's last token and its drafts.

A finished or padding request gets the inputs of vLLM's dummy requests: token 0 at the
first positions.
"""

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage


class Prepare(VllmStage):
    name = "prepare"

    def run(self, state: RoundState) -> None:
        self.kernels(self.name).prepare(
            state.shape, state.batch, self.requests, self.queries.limits, state.inputs
        )
        state.model_inputs = {
            "input_ids": state.inputs.input_ids,
            "positions": state.inputs.positions,
            "inputs_embeds": None,
            "intermediate_tensors": None,
        }
