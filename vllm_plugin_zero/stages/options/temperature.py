"""Divides the logits by the temperature, for the stages that need them so."""

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage


class Temperature(VllmStage):
    name, optional = "temperature", True
    fields = ("temperature",)

    def wanted(self, params: SamplingParams) -> bool:
        # `gumbel_sample` can apply the temperature itself, but `rejection_sample` cannot.
        return self.engine.most_drafts > 0 and params.temperature not in (0, 1)

    def run(self, state: RoundState) -> None:
        logits = state.editable_logits()
        apply_temperature(logits, state.batch.token_rows, self.queries.temperature)
