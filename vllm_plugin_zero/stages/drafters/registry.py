"""The speculators of vLLM's that have a drafter.

The scheduler and the doctor read this too, so it names classes without importing them.
"""

from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.spec_decode.dynamic.utils import build_dynamic_sd_schedule_lookup

_THEIRS, _OURS = "vllm.v1.worker.gpu.spec_decode.", f"{__package__}."


class Registration(NamedTuple):
    drafter: str  # Within this package.
    # Whether a round may verify fewer drafts than `num_speculative_tokens`.
    shortens: bool = True


_BLOCK = Registration("block.BlockDrafter")
_HEAD = Registration("model.EagleDrafter")
# By exact class: a subclass may do host work that a recording would miss.
_DRAFTERS = {
    "ngram.speculator.NgramGPUSpeculator": Registration("history.NgramDrafter"),
    "suffix.speculator.SuffixSpeculator": Registration("history.SuffixDrafter"),
    "standalone_ar.speculator.StandaloneARSpeculator": Registration(
        "model.DraftModelDrafter"
    ),
    "eagle.speculator.EagleSpeculator": _HEAD,
    "mtp.speculator.MTPSpeculator": _HEAD,
    "gemma4.speculator.Gemma4Speculator": _HEAD,
    "multi_module_mtp.speculator.MultiModuleMTPSpeculator": Registration(
        "multi_module.MultiModuleDrafter", shortens=False
    ),
    "dflash.speculator.DFlashSpeculator": _BLOCK,
    "dflash2.speculator.DFlash2Speculator": _BLOCK,
    "dspark.speculator.DSparkSpeculator": _BLOCK,
    "dspine.speculator.DSpineSpeculator": _BLOCK,
    "lilicorr.speculator.LiLiCorrSpeculator": _BLOCK,
    "xpress.speculator.XPressSpeculator": _BLOCK,
}


def _registration(config: VllmConfig) -> Registration | None:
    speculation = config.speculative_config
    name = speculation and speculation.speculator_config.speculator_class
    return _DRAFTERS.get((name or "").removeprefix(_THEIRS))


def drafter_class(config: VllmConfig) -> str | None:
    """The qualified name of the engine's drafter, if it speculates and there is one."""
    registration = _registration(config)
    return None if registration is None else _OURS + registration.drafter


def draft_counts(config: VllmConfig) -> list[int]:
    """The numbers of drafts that a round may verify, in descending order."""
    most, model = config.num_speculative_tokens, config.model_config
    if (registration := _registration(config)) is None:
        return [most]
    if by_size := config.speculative_config.num_speculative_tokens_per_batch_size:
        batch = config.scheduler_config.max_num_seqs
        counts = build_dynamic_sd_schedule_lookup(by_size, batch, most)[1:]
        return sorted(set(counts), reverse=True)
    # vLLM's metadata for recurrent layers can be recorded only at the full length.
    if model.is_hybrid or model.is_attention_free or not registration.shortens:
        return [most]
    return sorted({most, most // 2, 0}, reverse=True)
