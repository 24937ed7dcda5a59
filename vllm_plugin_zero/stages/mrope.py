"""M-RoPE. After the prompt, each axis is the position plus a request's fixed offset."""

from copy import copy

import torch

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.base import Runner, VllmStage


class MRope(VllmStage):
    name = "M-RoPE"

    @classmethod
    def applies(cls, runner: Runner) -> bool:
        return runner.model_state.rope_state is not None

    def set_up(self) -> None:
        self._rope = rope = copy(self.runner.model_state.rope_state)
        offsets = rope.prefill_delta
        rope.prefill_delta = copy(offsets)
        rope.prefill_delta.gpu = self.fixed(offsets)
        self._no_prefill = torch.zeros_like(self.queries.done)

    def run(self, state: RoundState) -> None:
        inputs = self.workspace.inputs
        self._rope.prepare_positions(
            state.batch.rows, inputs.query_start_loc, self._no_prefill, inputs.positions
        )
        state.model_inputs["positions"] = self._rope.get_positions(state.shape.tokens)
