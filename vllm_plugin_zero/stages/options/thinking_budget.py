"""Forces the end of a reasoning section that has used up its tokens."""

from vllm import SamplingParams
from vllm.v1.worker.gpu.sample.thinking_budget import apply_thinking_budget

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts


class ThinkingBudget(VllmStage):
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
