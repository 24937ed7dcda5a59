"""Points the attention metadata at each request's KV blocks and its next slots."""

from vllm_plugin_zero.executor.queries import QueryInfo
from vllm_plugin_zero.executor.stage import RoundShape, RoundState
from vllm_plugin_zero.stages.core import attention
from vllm_plugin_zero.stages.core.base import Trial, VllmStage


class KvBlocks(VllmStage):
    name = "KV blocks"
    serves = attention.SERVED

    def set_up(self) -> None:
        engine = self.engine
        self._attention = attention.StaticAttention(
            engine, engine.input_buffers, engine.attn_groups
        )
        # A request whose first round fills a block, and whose second starts the next.
        skipped = engine.config.cache_config.block_size - 1 - len(Trial().prompt)
        self.trial = Trial({"logprobs": 1}, skipped=max(skipped, 0))

    def plan(self, shape: RoundShape) -> None:
        self._attention.plan(shape.batch_size, shape.width)

    def load(self, queries: list[QueryInfo], shape: RoundShape) -> None:
        tables = self.engine.block_tables
        tables.gather_block_tables(
            self.workspace.batch.members[: len(queries)],
            shape.batch_size,
            num_computed_tokens=self.requests.num_computed,
        )
        attention.map_block_tables(tables, self.engine.attn_groups, shape.batch_size)

    def run(self, state: RoundState) -> None:
        rows, width = state.batch.live_rows, state.shape.width
        state.attention = self._attention.refresh(rows, width)
