"""A seed's tokens depend on the drafts, so a seeded request needs vLLM's own drafts."""

from vllm.sampling_params import SamplingParams, SamplingType

from vllm_plugin_zero.stages.core.base import VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts


class Seeded(VllmStage):
    """Launches nothing. Its name among a round's options selects the recording in which
    the drafter uses its real head."""

    name = "seeded"

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.has_draft_head

    def wanted(self, params: SamplingParams) -> bool:
        return params.sampling_type == SamplingType.RANDOM_SEED
