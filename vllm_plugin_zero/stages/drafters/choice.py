"""The drafter for an engine's speculative method."""

from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import (
    StandaloneARSpeculator,
)
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_plugin_zero.executor.stage import Workspace
from vllm_plugin_zero.stages.attention import attention_blocker
from vllm_plugin_zero.stages.base import Runner
from vllm_plugin_zero.stages.drafters.base import Drafter
from vllm_plugin_zero.stages.drafters.history import NgramDrafter, SuffixDrafter
from vllm_plugin_zero.stages.drafters.model import DraftModelDrafter, EagleDrafter

# By exact type: a subclass may do host work that a recording would miss.
_DRAFTERS: dict[type, type[Drafter]] = {
    NgramGPUSpeculator: NgramDrafter,
    SuffixSpeculator: SuffixDrafter,
    StandaloneARSpeculator: DraftModelDrafter,
    EagleSpeculator: EagleDrafter,
    MTPSpeculator: EagleDrafter,
}


def drafter_blocker(runner: Runner) -> str | None:
    if runner.speculator is None:
        return None
    if type(runner.speculator) not in _DRAFTERS:
        return f"--speculative-config.method {runner.speculative_config.method}"
    groups = getattr(runner.speculator, "attn_groups", [])
    return attention_blocker(groups, runner.num_speculative_steps)


def make_drafter(runner: Runner, workspace: Workspace) -> Drafter | None:
    if runner.speculator is None:
        return None
    return _DRAFTERS[type(runner.speculator)](runner, workspace)
