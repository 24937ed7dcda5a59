"""The served model's forward pass and logits."""

from collections.abc import Sequence

import torch
from vllm.forward_context import set_forward_context

from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.attention import StaticAttention, map_block_tables
from vllm_plugin_zero.stages.base import VllmStage


class Forward(VllmStage):
    name = "forward"

    def set_up(self) -> None:
        runner = self.runner
        self._attention = StaticAttention(
            runner, runner.input_buffers, runner.attn_groups
        )

    def plan(self, shape: RoundShape) -> None:
        self._attention.plan(shape.batch_size, shape.width)

    def load(self, queries: Sequence[Query], shape: RoundShape) -> None:
        tables = self.runner.block_tables
        tables.gather_block_tables(
            self.workspace.batch.members[: len(queries)],
            shape.batch_size,
            num_computed_tokens=self.workspace.requests.num_computed,
        )
        map_block_tables(tables, self.runner.attn_groups, shape.batch_size)

    def run(self, state: RoundState) -> None:
        runner, inputs, shape = self.runner, self.workspace.inputs, state.shape
        state.attention = attention = self._attention.refresh(
            state.batch.live_rows, inputs.positions[: shape.tokens], shape.width
        )
        with set_forward_context(
            attention.attn_metadata,
            runner.vllm_config,
            num_tokens=shape.tokens,
            slot_mapping=attention.slot_mappings,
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
