"""The logprobs that a request asks for."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from vllm import SamplingParams

from vllm_plugin_zero.executor.buffers import Logits
from vllm_plugin_zero.executor.burst import BurstResult
from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts

# The most alternatives for a token that a round returns; also the OpenAI API's limit.
MAX_LOGPROBS = 20
# A token's entry has its own id and its alternatives' ids, as many values, and its rank.
VALUES, RANK, ENTRY = MAX_LOGPROBS + 1, 2 * MAX_LOGPROBS + 2, 2 * MAX_LOGPROBS + 3


class LogprobBuffers(NamedTuple):
    alternatives: torch.Tensor  # [rows] int32; -1 if the request wants no logprobs.
    # [tokens, 2] float32: two terms to subtract from a logit, one after the other.
    normalisers: torch.Tensor
    words: torch.Tensor  # [batch, most_tokens, ENTRY] int32
    floats: torch.Tensor  # The same memory, as float32.
    most_tokens: int
    normalise: int  # 0 to report logits.


def reported_logits(engine: EngineParts, state: RoundState) -> Logits:
    processed = engine.sampler.logprobs_mode.startswith("processed")
    return Logits.of(state.logits if processed else state.raw_logits)


class Logprobs(VllmStage):
    """The logprob and rank of each returned token, and its most likely alternatives."""

    name, optional = "logprobs", True
    fields = ("logprobs",)

    @classmethod
    def blocker(cls, params: SamplingParams) -> str | None:
        fits = params.logprob_token_ids or 0 <= (params.logprobs or 0) <= MAX_LOGPROBS
        return None if fits else f"more than {MAX_LOGPROBS} logprobs"

    def set_up(self) -> None:
        mode, results = self.engine.sampler.logprobs_mode, self.workspace.results
        if mode.startswith("processed"):
            self.needs = ("temperature",)
        words = results.data.new_zeros(len(results.data), results.most_tokens, ENTRY)
        self.output = words
        self._buffers = LogprobBuffers(
            alternatives=self.queries.add_table(torch.int32, _alternatives, fill=-1),
            normalisers=words.new_zeros(len(self.workspace.batch.token_rows), 2).float(),
            words=words,
            floats=words.view(torch.float32),
            most_tokens=results.most_tokens,
            normalise=int(mode.endswith("logprobs")),
        )

    def wanted(self, params: SamplingParams) -> bool:
        return params.logprobs is not None

    def trial(self) -> Trial:
        return Trial({"logprobs": 1}, prompt=(162, 163))

    def run(self, state: RoundState) -> None:
        self.kernels(self.name).keep_logprobs(
            state.shape,
            state.batch,
            reported_logits(self.engine, state),
            state.verdict,
            self.workspace.results,
            self._buffers,
        )
        state.log_normalisers = self._buffers.normalisers

    def collect(
        self, result: BurstResult, queries: Sequence[Query], output: np.ndarray | None
    ) -> None:
        assert output is not None
        entries, columns = result.by_token(output), 1 + max(map(_alternatives, queries))
        values = entries[:, VALUES : VALUES + columns].view(np.float32)
        result.logprobs = entries[:, :columns], values, entries[:, RANK]


def _alternatives(query: Query) -> int:
    if Logprobs.name not in query.options:
        return -1
    params = query.params
    return 0 if params.logprob_token_ids else min(params.logprobs, MAX_LOGPROBS)


class NamedTokens(NamedTuple):
    counts: torch.Tensor  # [rows] int32
    token_ids: torch.Tensor  # [rows, most_ids] int32
    data: torch.Tensor  # [batch, most_tokens, most_ids] float32
    most_ids: int
    most_tokens: int


class LogprobTokenIds(VllmStage):
    """The logprobs of tokens that a request names, in place of the most likely ones."""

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
        self.kernels(self.name).keep_named[(state.shape.tokens,)](
            state.batch.live_rows,
            reported_logits(self.engine, state),
            state.log_normalisers,
            state.verdict.lens,
            self.workspace.results,
            self._named,
            state.shape.width,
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
