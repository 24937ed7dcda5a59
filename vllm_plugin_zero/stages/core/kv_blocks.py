"""Points the attention metadata at each request's KV blocks and its next slots."""

from collections.abc import Sequence

from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.attention import (
    REBUILT,
    REFRESHED,
    REPLANNED,
    VIEWS,
    StaticAttention,
    map_block_tables,
)
from vllm_plugin_zero.stages.core.base import Trial, VllmStage


class KvBlocks(VllmStage):
    name = "KV blocks"
    serves = *REFRESHED, *VIEWS, *REPLANNED, *REBUILT

    def set_up(self) -> None:
        engine = self.engine
        self._attention = StaticAttention(
            engine, engine.input_buffers, engine.attn_groups
        )

    def plan(self, shape: RoundShape) -> None:
        self._attention.plan(shape.batch_size, shape.width)

    def load(self, queries: Sequence[Query], shape: RoundShape) -> None:
        tables = self.engine.block_tables
        tables.gather_block_tables(
            self.workspace.batch.members[: len(queries)],
            shape.batch_size,
            num_computed_tokens=self.requests.num_computed,
        )
        map_block_tables(tables, self.engine.attn_groups, shape.batch_size)

    def trial(self) -> Trial:
        """A request whose first round fills a block, and whose second starts the next."""
        skipped = self.engine.config.cache_config.block_size - 1 - len(Trial().prompt)
        return Trial({"logprobs": 1}, skipped=max(skipped, 0))

    def run(self, state: RoundState) -> None:
        live_rows, positions = state.batch.live_rows, state.inputs.positions
        state.attention = self._attention.refresh(live_rows, positions, state.shape.width)
