"""M-RoPE. After the prompt, each axis is the position plus a request's fixed offset."""

from copy import copy
from functools import partial

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts


class MRope(VllmStage):
    name = "M-RoPE"

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.model_state.rope_state is not None

    def set_up(self) -> None:
        self._rope = rope = copy(self.engine.model_state.rope_state)
        offsets = rope.prefill_delta
        rope.prefill_delta = copy(offsets)
        # An image makes the offset negative, and a finished or padding request is at
        # position 0. To keep the sum valid, such a request reads 0 from row -1.
        table = partial(self.queries.add_table, offsets.dtype, dead_row=True)
        rope.prefill_delta.gpu = table(lambda query: offsets.np[query.row])
        self._no_prefill = table(lambda query: 0)

    def run(self, state: RoundState) -> None:
        inputs, rows = state.inputs, state.batch.live_rows
        self._rope.prepare_positions(
            rows, inputs.query_start_loc, self._no_prefill, inputs.positions
        )
        state.model_inputs["positions"] = self._rope.get_positions(state.shape.tokens)
