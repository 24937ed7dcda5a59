"""M-RoPE. After the prompt, each axis is the position plus a request's fixed offset."""

from copy import copy
from functools import partial

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Runner, VllmStage


class MRope(VllmStage):
    name = "M-RoPE"

    @classmethod
    def applies(cls, runner: Runner) -> bool:
        return runner.model_state.rope_state is not None

    def set_up(self) -> None:
        self._rope = rope = copy(self.runner.model_state.rope_state)
        offsets = rope.prefill_delta
        rope.prefill_delta = copy(offsets)
        # An image makes the offset negative. A finished or padding request is at
        # position 0, so it reads an offset of 0 from row -1.
        table = partial(self.queries.add_table, offsets.dtype, dead_row=True)
        rope.prefill_delta.gpu = table(lambda query: offsets.np[query.row])
        self._no_prefill = table(lambda query: 0)

    def run(self, state: RoundState) -> None:
        inputs, rows = self.workspace.inputs, state.batch.live_rows
        self._rope.prepare_positions(
            rows, inputs.query_start_loc, self._no_prefill, inputs.positions
        )
        state.model_inputs["positions"] = self._rope.get_positions(state.shape.tokens)
