"""The options that vLLM serves with a logits processor."""

from copy import copy
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
from vllm import SamplingParams, envs
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState
from vllm.v1.worker.gpu.sample.thinking_budget import ThinkingBudgetState

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts
from vllm_plugin_zero.upstream import names

# For a row that no request has had. Other values are 0.
_NEUTRAL = {"repetition_penalty": 1, "thinking_token_budget": -1}


class _Processor(VllmStage):
    """Runs vLLM's own `apply`, on a copy of the processor that a recording may hold."""

    optional = True
    kind: ClassVar[Any]

    def set_up(self) -> None:
        sampler = self.engine.sampler
        candidates = *sampler.logits_processors, sampler.thinking_budget_state
        [self._own] = (copy(each) for each in candidates if type(each) is self.kind)
        # `apply` asks the host's values what to launch, so these ask for the most.
        most, state = np.array([envs.VLLM_MAX_NUM_BAD_WORDS]), vars(self._own)
        for name, value in state.items():
            if isinstance(value, UvaBackedTensor):
                fixed = self.fixed(value, _NEUTRAL.get(name, 0))
                state[name] = SimpleNamespace(gpu=fixed, np=most)
            elif name.startswith("use_"):
                state[name] = most
        state["req_states"] = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=self.requests.token_ids),
            total_len=SimpleNamespace(gpu=self.requests.total_len),
            prompt_len=SimpleNamespace(gpu=self.queries.prompt_len),
        )

    def run(self, state: RoundState) -> None:
        context = SimpleNamespace(  # As vLLM's `LogitsContext`.
            idx_mapping=state.batch.rows,
            idx_mapping_np=[0],
            expanded_idx_mapping=state.batch.token_rows,
            expanded_local_pos=state.batch.token_steps,
            input_ids=state.batch.candidates,
            pos=state.inputs.positions,
        )
        self._own.apply(state.editable_logits(), context)


class Bias(_Processor):
    """Allowed tokens, logit biases, and the ban on stopping before `min_tokens`."""

    name, kind = "bias", LogitBiasState
    fields = "allowed_token_ids", "logit_bias", "min_tokens"
    trial = Trial({"logit_bias": {1: 100}})


class Penalties(_Processor):
    """`Commit` keeps their counts."""

    name, kind = "penalties", PenaltiesState
    fields = "repetition_penalty", "frequency_penalty", "presence_penalty"
    trial = Trial({"logit_bias": {1: 100}, "frequency_penalty": 200})


class BadWords(_Processor):
    name, kind = "bad words", BadWordsState
    fields = ("bad_words",)
    trial = Trial({"logit_bias": {1: 100}, names.BAD_WORD_IDS: [[1, 1]]})

    def wanted(self, params: SamplingParams) -> bool:
        return bool(params.bad_words_token_ids)


class ThinkingBudget(_Processor):
    name, kind = "thinking budget", ThinkingBudgetState
    fields = ("thinking_token_budget",)

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.sampler.thinking_budget_state.enabled

    def prepare_trial(self) -> Trial:
        start = self.engine.config.reasoning_config.reasoning_start_token_ids
        return Trial({"thinking_token_budget": 1}, prompt=(100, *start))
