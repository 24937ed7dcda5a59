"""The options that shape the distribution which a token is drawn from."""

import torch
from vllm import SamplingParams
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature
from vllm.v1.worker.gpu.sample.min_p import apply_min_p

from vllm_plugin_zero.executor.queries import QueryInfo
from vllm_plugin_zero.executor.stage import RoundShape, RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage


class Temperature(VllmStage):
    """Divides the logits by the temperature, for the stages that need them so."""

    name, optional = "temperature", True
    fields = ("temperature",)

    def wanted(self, params: SamplingParams) -> bool:
        # `gumbel_sample` can apply the temperature itself, but `rejection_sample` cannot.
        rejects = self.engine.config.speculative_config is not None
        return rejects and params.temperature not in (0, 1)

    def run(self, state: RoundState) -> None:
        logits = state.editable_logits()
        apply_temperature(logits, state.batch.token_rows, self.queries.temperature)


class MinP(VllmStage):
    """Drops the tokens that are much less likely than the best one."""

    name, optional = "min_p", True
    fields, needs = ("min_p",), ("temperature",)
    trial = Trial({"temperature": 2, "min_p": 0.999})

    def set_up(self) -> None:
        self._min_p = self.fixed(self.engine.sampler.sampling_states.min_p)

    def run(self, state: RoundState) -> None:
        apply_min_p(state.editable_logits(), state.batch.token_rows, self._min_p)


class Truncation(VllmStage):
    """Top-k, then top-p."""

    name, optional = "truncation", True
    fields, needs = ("top_k", "top_p"), ("temperature",)
    trial = Trial({"temperature": 1, "top_k": 1}, prompt=(131, 132))

    def set_up(self) -> None:
        # vLLM's kernel takes a value for each scored token.
        token_rows = self.workspace.batch.token_rows
        self._top_k = self.queries.top_k[token_rows]
        self._top_p = self.queries.top_p[token_rows]

    def wanted(self, params: SamplingParams) -> bool:
        return 0 < params.top_k < self.engine.vocab_size or params.top_p < 1

    def load(self, queries: list[QueryInfo], shape: RoundShape) -> None:
        rows = self.workspace.batch.members[: len(queries)]
        if shape.drafts:
            rows = rows[:, None].expand(-1, shape.width).flatten()
        torch.index_select(self.queries.top_k, 0, rows, out=self._top_k[: len(rows)])
        torch.index_select(self.queries.top_p, 0, rows, out=self._top_p[: len(rows)])

    def run(self, state: RoundState) -> None:
        tokens = state.shape.tokens
        state.logits = apply_top_k_top_p(
            state.editable_logits(), self._top_k[:tokens], self._top_p[:tokens]
        )
