"""vLLM's speculators as drafters. Their state is shared with stock steps."""

from collections.abc import Callable

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.eagle.speculator import EagleSpeculator
from vllm.v1.worker.gpu.spec_decode.mtp.speculator import MTPSpeculator
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator import (
    StandaloneARSpeculator,
)
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_plugin_zero.engine.attention import attention_blocker
from vllm_plugin_zero.engine.drafters.history import NgramDrafter, SuffixDrafter
from vllm_plugin_zero.engine.drafters.model import DraftModelDrafter, EagleDrafter
from vllm_plugin_zero.engine.target import VllmTarget
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.models import Drafter

# By exact type: a subclass may do host work that a recording would miss.
_DRAFTERS: dict[type, Callable[..., Drafter]] = {
    NgramGPUSpeculator: NgramDrafter,
    SuffixSpeculator: SuffixDrafter,
    StandaloneARSpeculator: DraftModelDrafter,
    EagleSpeculator: EagleDrafter,
    MTPSpeculator: EagleDrafter,
}


def drafter_blocker(runner: GPUModelRunner) -> str | None:
    if runner.speculator is None:
        return None
    if type(runner.speculator) not in _DRAFTERS:
        return f"speculative method {runner.speculative_config.method}"
    groups = getattr(runner.speculator, "attn_groups", [])
    return attention_blocker(groups, runner.num_speculative_steps)


def make_drafter(
    runner: GPUModelRunner, target: VllmTarget, device: Device
) -> Drafter | None:
    if runner.speculator is None:
        return None
    return _DRAFTERS[type(runner.speculator)](runner, target, device)
