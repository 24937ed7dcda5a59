"""Fills the model's inputs from each request's last token and its drafts.

A finished or padding request gets the inputs of vLLM's dummy requests: token 0 at the
first positions.
"""

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage


class Prepare(VllmStage):
    name = "prepare"

    def run(self, state: RoundState) -> None:
        workspace, shape = self.workspace, state.shape
        inputs = workspace.inputs
        workspace.device.kernels(self.name).prepare(
            shape, state.batch, workspace.requests, self.queries.limits, inputs
        )
        state.model_inputs = {
            "input_ids": inputs.input_ids[: shape.tokens],
            "positions": inputs.positions[: shape.tokens],
            "inputs_embeds": None,
            "intermediate_tensors": None,
        }
