"""The logprobs of tokens that a request names, in place of the most likely ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from vllm import SamplingParams

from vllm_plugin_zero.executor.burst import BurstResult
from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.stages.options.logprobs import reported_logits


class NamedTokens(NamedTuple):
    counts: torch.Tensor  # [rows] int32
    token_ids: torch.Tensor  # [rows, most_ids] int32
    data: torch.Tensor  # [batch, most_tokens, most_ids] float32
    most_ids: int
    most_tokens: int


class LogprobTokenIds(VllmStage):
    name, optional = "logprob_token_ids", True
    fields, needs = ("logprob_token_ids",), ("logprobs",)

    def set_up(self) -> None:
        state = self.engine.sampler.logprob_token_ids_state
        ids, results = state.token_ids.gpu, self.workspace.results
        size = len(results.data), results.most_tokens, ids.shape[1]
        self.output = values = ids.new_zeros(size, dtype=torch.float32)
        counts = self.fixed(state.num_token_ids)
        self._named = NamedTokens(counts, ids, values, ids.shape[1], results.most_tokens)

    def wanted(self, params: SamplingParams) -> bool:
        return bool(params.logprob_token_ids)

    def trial(self) -> Trial:
        return Trial({"logprob_token_ids": [1, 0]})

    def run(self, state: RoundState) -> None:
        self.kernels(self.name).keep_named(
            state.shape,
            state.batch,
            reported_logits(self.engine, state),
            state.log_normalisers,
            state.verdict,
            self.workspace.results,
            self._named,
        )

    def collect(
        self, result: BurstResult, queries: Sequence[Query], output: np.ndarray | None
    ) -> None:
        assert output is not None and result.logprobs is not None
        ids, values, ranks = result.logprobs
        named = [query.params.logprob_token_ids or () for query in queries]
        widening = (0, 0), (0, max(1 + max(map(len, named)) - ids.shape[1], 0))
        ids, values, end = np.pad(ids, widening), np.pad(values, widening), 0
        for own, update, scores in zip(named, result.updates, output, strict=True):
            count = len(update.tokens)
            place, end = np.s_[end : end + count, 1 : 1 + len(own)], end + count
            ids[place], values[place] = own, scores[:count, : len(own)]
        result.logprobs = ids, values, ranks
