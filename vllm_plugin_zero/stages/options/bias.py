"""Allowed tokens, logit biases, and the ban on stopping before `min_tokens`."""

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState, apply_logit_bias

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.upstream.sampler import logits_processor


class Bias(VllmStage):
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
