"""Finds the features that a change within a supported release of vLLM puts at risk.

contract.toml lists the entries, and digests.json what they are in each release.
"""

import json
import tomllib
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

from vllm_plugin_zero.upstream import source
from vllm_plugin_zero.upstream.releases import installed_release

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DIGESTS = Path(__file__).with_name("digests.json")
Part = Literal["rounds", "cpu", "review"]


class Entry(NamedTuple):
    part: Part
    feature: str
    module: str  # Within `vllm`.
    name: str

    def __str__(self) -> str:
        return f"vllm.{self.module}.{self.name}"


@cache
def _listed() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def original_of(stand_in: str) -> str:
    [name] = (own[stand_in] for own in _listed()["stand_ins"].values() if stand_in in own)
    return f"vllm.{name}"


def entries() -> list[Entry]:
    return [
        Entry(part, feature, module, name)
        for part in get_args(Part)
        for feature, modules in _listed()[part].items()
        for module, names in modules.items()
        for name in names
    ] + [
        Entry("cpu", feature, *original.rsplit(".", 1))
        for feature, originals in _listed()["stand_ins"].items()
        for original in originals.values()
    ]


@cache
def changed(part: Part) -> list[Entry]:
    """For a release without digests, the entries that differ from the newest with."""
    recorded = json.loads(DIGESTS.read_text("utf-8"))
    known = recorded.get(installed_release()) or [*recorded.values()][-1]
    return [
        entry
        for entry in entries()
        if entry.part == part
        and source.digest(entry.module, entry.name) != known.get(str(entry), "")
    ]


def breach(part: Part, config: "VllmConfig") -> Entry | None:
    """A changed entry of a feature that this engine uses."""
    return next((e for e in changed(part) if _features(config).get(e.feature)), None)


def _features(config: "VllmConfig") -> dict[str, object]:
    model, speculation = config.model_config, config.speculative_config
    method = speculation.method if speculation else ""
    return {
        "any model": True,
        "M-RoPE": model.uses_mrope,
        "hybrid models": model.is_hybrid or model.is_attention_free,
        "experts": model.is_moe,
        "LoRA": config.lora_config,
        "sleep mode": model.enable_sleep_mode,
        "thinking budgets": config.reasoning_config,
        "speculation": speculation,
        "ngram drafts": method.startswith("ngram"),
        "suffix drafts": method == "suffix",
        "draft models": method and not method.startswith(("ngram", "suffix")),
        "block drafts": method in ("dflash", "dspark"),
        "multi-module MTP": speculation and speculation.use_multi_module_mtp(),
        "MLA": model.use_mla,
        model.hf_text_config.model_type: True,
        "routed experts": config.aux_output_config.enable_return_routed_experts,
        "sampling masks": model.return_sampling_mask,
    }
