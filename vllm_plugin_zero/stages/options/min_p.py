"""Drops the tokens that are much less likely than the best one."""

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.min_p import apply_min_p

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage


class MinP(VllmStage):
    name, optional = "min_p", True
    fields, needs = ("min_p",), ("temperature",)

    def set_up(self) -> None:
        self._min_p = self.fixed(self.engine.sampler.sampling_states.min_p)

    def wanted(self, params: SamplingParams) -> bool:
        return params.min_p > 0

    def trial(self) -> Trial:
        return Trial({"temperature": 2, "min_p": 0.999})

    def run(self, state: RoundState) -> None:
        apply_min_p(state.editable_logits(), state.batch.token_rows, self._min_p)
