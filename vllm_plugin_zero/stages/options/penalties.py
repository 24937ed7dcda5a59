"""Repetition, frequency and presence penalties. `commit` keeps their counts."""

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.penalties import apply_penalties, use_penalty

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage


class Penalties(VllmStage):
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
