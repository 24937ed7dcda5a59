"""Bans the last token of each bad word whose other tokens end the output."""

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState, apply_bad_words

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.upstream import names
from vllm_plugin_zero.upstream.sampler import logits_processor


class BadWords(VllmStage):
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
