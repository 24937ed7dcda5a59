"""Which tokens a seed yields depends on the drafts, so they must be vLLM's own."""

from vllm.sampling_params import SamplingParams, SamplingType

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Runner, VllmStage


class Seeded(VllmStage):
    """Launches nothing. Its name among a round's options selects the recording in which
    the drafter uses its real head."""

    name = "seeded"

    @classmethod
    def applies(cls, runner: Runner) -> bool:
        return runner.draft_head is not None

    def wanted(self, params: SamplingParams) -> bool:
        return params.sampling_type == SamplingType.RANDOM_SEED

    def run(self, state: RoundState) -> None:
        pass
