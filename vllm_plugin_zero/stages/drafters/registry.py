"""The speculators of vLLM's that have a drafter.

The scheduler and the doctor read this too, so it names classes without importing them.
"""

from typing import NamedTuple

from vllm.config import VllmConfig

_THEIRS, _OURS = "vllm.v1.worker.gpu.spec_decode.", f"{__package__}."


class Registration(NamedTuple):
    drafter: str  # Within this package.
    # Whether a round may verify fewer drafts than `num_speculative_tokens`.
    shortens: bool = True
    # Whether its drafts follow a match in earlier text, and each round makes them all.
    matches: bool = False


_BLOCK = Registration("block.BlockDrafter")
_HEAD = Registration("model.EagleDrafter")
# By exact class: a subclass may do host work that a recording would miss.
_DRAFTERS = {
    "ngram.speculator.NgramGPUSpeculator": Registration(
        "history.NgramDrafter", matches=True
    ),
    "suffix.speculator.SuffixSpeculator": Registration(
        "history.SuffixDrafter", matches=True
    ),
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


def drafts_follow_matches(config: VllmConfig) -> bool:
    """Also true of the drafts that rounds make without a speculative config."""
    registration = _registration(config)
    return registration is None or registration.matches


def drafter_shortens(config: VllmConfig) -> bool:
    registration = _registration(config)
    return registration is not None and registration.shortens
