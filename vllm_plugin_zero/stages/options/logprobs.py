"""The logprobs that a request asks for."""

from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.v1.outputs import LogprobsLists

from vllm_plugin_zero.executor.buffers import Logits
from vllm_plugin_zero.executor.burst import BurstResult
from vllm_plugin_zero.executor.queries import QueryInfo
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage

# The most alternatives for a token that a round returns; also the OpenAI API's limit.
MAX_LOGPROBS = 20
MOST_NAMED = MAX_LOGPROB_TOKEN_IDS
# A token's entry has its rank, and then pairs of an id and its value: the token's own,
# and those of its alternatives or of the tokens that the request names.
ENTRY = 1 + 2 * (1 + MOST_NAMED)


class LogprobBuffers(NamedTuple):
    alternatives: torch.Tensor  # [rows] int32; -1 if the request wants no logprobs.
    num_named: torch.Tensor  # [rows] int32: ids that take the alternatives' place.
    named: torch.Tensor  # [rows, MOST_NAMED] int32
    words: torch.Tensor  # [batch, most_tokens, ENTRY] int32
    floats: torch.Tensor  # The same memory, as float32.
    most_tokens: int
    normalise: int  # 0 to report logits.


class Logprobs(VllmStage):
    """The logprob and rank of each returned token, and of its alternatives."""

    name, optional = "logprobs", True
    fields = "logprobs", "logprob_token_ids"
    trial = Trial({"logprobs": 1}, prompt=(162, 163))

    def set_up(self) -> None:
        mode, results = self.engine.sampler.logprobs_mode, self.workspace.results
        named = self.engine.sampler.logprob_token_ids_state
        self.needs = ("temperature",) if mode.startswith("processed") else ()
        words = results.data.new_zeros(len(results.data), results.most_tokens, ENTRY)
        self.output = words
        self._buffers = LogprobBuffers(
            alternatives=self.queries.add_table(torch.int32, _alternatives, fill=-1),
            num_named=self.fixed(named.num_token_ids),
            named=named.token_ids.gpu,
            words=words,
            floats=words.view(torch.float32),
            most_tokens=results.most_tokens,
            normalise=int(mode.endswith("logprobs")),
        )

    def run(self, state: RoundState) -> None:
        logits = Logits.of(state.logits if self.needs else state.raw_logits)
        results, kernels = self.workspace.results, self.kernels(self.name)
        kernels.keep_logprobs(
            state.shape, state.batch, logits, state.verdict, results, self._buffers
        )

    def columns(self, queries: list[QueryInfo]) -> int:
        named = (len(query.params.logprob_token_ids or ()) for query in queries)
        return 3 + 2 * max(*named, *map(_alternatives, queries))

    def collect(self, result: BurstResult, output: Any) -> None:
        entries = result.by_token(output)
        ids, values = entries[:, 1::2], entries[:, 2::2].view(np.float32)
        result.logprobs = LogprobsLists(ids, values, entries[:, 0], result.starts())


def _alternatives(query: QueryInfo) -> int:
    if Logprobs.name not in query.options:
        return -1
    return 0 if query.params.logprob_token_ids else query.params.logprobs
