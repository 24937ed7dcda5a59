"""The speculators of vLLM's that have a drafter.

The scheduler and the doctor read this too, so it names classes without importing them.
"""

from typing import NamedTuple

from vllm.config import VllmConfig

_THEIRS = "vllm.v1.worker.gpu.spec_decode."


class Registration(NamedTuple):
    drafter: str  # Within this package, or "" if there is none.
    # Whether a round may verify fewer drafts than `num_speculative_tokens`.
    shortens: bool = True
    # Whether its drafts follow a match in earlier text, and each round makes them all.
    matches: bool = False


# Without a speculative config, rounds may draft from matches by themselves.
_NONE = Registration("", shortens=False, matches=True)
_BLOCK = Registration("model.BlockDrafter")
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
        "model.MultiModuleDrafter", shortens=False
    ),
    "dflash.speculator.DFlashSpeculator": _BLOCK,
    "dflash2.speculator.DFlash2Speculator": _BLOCK,
    "dspark.speculator.DSparkSpeculator": _BLOCK,
    "dspine.speculator.DSpineSpeculator": _BLOCK,
    "lilicorr.speculator.LiLiCorrSpeculator": _BLOCK,
    "xpress.speculator.XPressSpeculator": _BLOCK,
}


def registration(config: VllmConfig) -> Registration:
    speculation = config.speculative_config
    name = speculation and speculation.speculator_config.speculator_class
    return _DRAFTERS.get((name or "").removeprefix(_THEIRS), _NONE)
