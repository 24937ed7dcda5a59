"""The options that vLLM serves with a logits processor, in the order that they apply."""

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState, apply_bad_words
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState, apply_logit_bias
from vllm.v1.worker.gpu.sample.penalties import apply_penalties, use_penalty
from vllm.v1.worker.gpu.sample.thinking_budget import apply_thinking_budget

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts
from vllm_plugin_zero.upstream import names
from vllm_plugin_zero.upstream.sampler import logits_processor


class Bias(VllmStage):
    """Allowed tokens, logit biases, and the ban on stopping before `min_tokens`."""

    name, optional = "bias", True
    fields = "allowed_token_ids", "logit_bias", "min_tokens"

    def set_up(self) -> None:
        self._state = logits_processor(self.engine.sampler, LogitBiasState)
        self._num_allowed = self.fixed(self._state.num_allowed_token_ids)
        self._num_biases = self.fixed(self._state.num_logit_bias)
        self._num_stops = self.fixed(self._state.num_stop_token_ids)
        # If a grammar allows only a stop token, `min_tokens` must not ban it.
        self._has_grammar = self.fixed(self._state.restore_when_all_masked)

    def wanted(self, params: SamplingParams) -> bool:
        return bool(params.allowed_token_ids or params.logit_bias or params.min_tokens)

    def trial(self) -> Trial:
        return Trial({"logit_bias": {1: 100}})

    def run(self, state: RoundState) -> None:
        apply_logit_bias(
            state.editable_logits(),
            state.batch.token_rows,
            state.inputs.positions,
            self._num_allowed,
            self._state.allowed_token_ids.gpu,
            self._num_biases,
            self._state.logit_bias_token_ids.gpu,
            self._state.logit_bias.gpu,
            self.queries.min_length,
            self._num_stops,
            self._has_grammar,
            self._state.stop_token_ids.gpu,
            "grammar" in state.shape.options,
        )


class Penalties(VllmStage):
    """Repetition, frequency and presence penalties. `commit` keeps their counts."""

    name, optional = "penalties", True
    fields = "repetition_penalty", "frequency_penalty", "presence_penalty"

    def set_up(self) -> None:
        self._state = self.engine.sampler.penalties_state
        self._repetition = self.fixed(self._state.repetition_penalty, fill=1)
        self._frequency = self.fixed(self._state.frequency_penalty)
        self._presence = self.fixed(self._state.presence_penalty)

    def wanted(self, params: SamplingParams) -> bool:
        return use_penalty(params)

    def trial(self) -> Trial:
        return Trial({"logit_bias": {1: 100}, "frequency_penalty": 200})

    def run(self, state: RoundState) -> None:
        apply_penalties(
            state.editable_logits(),
            state.batch.token_rows,
            state.batch.candidates,
            state.batch.token_steps,
            self._repetition,
            self._frequency,
            self._presence,
            self._state.prompt_bin_mask,
            self._state.output_bin_counts,
        )


class BadWords(VllmStage):
    """Bans the last token of each bad word whose other tokens end the output."""

    name, optional = "bad words", True
    fields = ("bad_words",)

    def set_up(self) -> None:
        self._state = logits_processor(self.engine.sampler, BadWordsState)
        self._num_words = self.fixed(self._state.num_bad_words)

    def wanted(self, params: SamplingParams) -> bool:
        return bool(params.bad_words_token_ids)

    def trial(self) -> Trial:
        return Trial({"logit_bias": {1: 100}, names.BAD_WORD_IDS: [[1, 1]]})

    def run(self, state: RoundState) -> None:
        offsets = self._state.bad_word_offsets.gpu
        apply_bad_words(
            state.editable_logits(),
            state.batch.token_rows,
            self._state.bad_word_token_ids.gpu,
            offsets,
            self._num_words,
            self.requests.token_ids,
            self.queries.prompt_len,
            self.requests.total_len,
            state.batch.candidates,
            state.batch.token_steps,
            max_num_bad_words=offsets.shape[1] - 1,
        )


class ThinkingBudget(VllmStage):
    """Forces the end of a reasoning section that has used up its tokens."""

    name, optional = "thinking budget", True
    fields = ("thinking_token_budget",)

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.sampler.thinking_budget_state.enabled

    def set_up(self) -> None:
        self._state = self.engine.sampler.thinking_budget_state
        self._budgets = self.fixed(self._state.thinking_token_budget, fill=-1)

    def wanted(self, params: SamplingParams) -> bool:
        return params.thinking_token_budget is not None

    def trial(self) -> Trial:
        start = self.engine.config.reasoning_config.reasoning_start_token_ids
        return Trial({"thinking_token_budget": 1}, prompt=(100, *start))

    def run(self, state: RoundState) -> None:
        markers = self._state
        apply_thinking_budget(
            state.editable_logits(),
            state.batch.rows,
            state.batch.token_rows,
            self._budgets,
            self.requests.token_ids,
            self.requests.total_len,
            state.batch.candidates,
            state.batch.token_steps,
            markers.cached_last_start,
            markers.cached_last_end,
            markers.cached_scan_pos,
            markers.reasoning_start_token_ids,
            markers.natural_reasoning_end_token_ids,
            markers.reasoning_end_token_ids,
        )
