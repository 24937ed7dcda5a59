"""What the doctor adds to the verdict that a model would burst."""

import shlex
from collections.abc import Iterator

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_plugin_zero.cli.verdict import Verdict
from vllm_plugin_zero.engine.models import decoding_builder_class, is_served
from vllm_plugin_zero.engine.own_drafts import describe_own_drafts, own_drafts_blocker

# Metadata builders whose kernels the mock GPU lacks, by the start of their names.
_UNTESTED = "FlashInfer", "FlashMLA", "Cutlass", "Tokenspeed", "KimiK3Indexer"
_MTP_FIELDS = "num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"


def remarks(found: Verdict, config: VllmConfig) -> Iterator[str]:
    if config.speculative_config is None:
        attention = found.skeleton.attention if found.skeleton else ()
        drafts = describe_own_drafts(config, own_drafts_blocker(config, attention))
        yield f"Drafts: Its rounds would make {drafts}."
    if current_platform.is_cuda() and (doubts := [*_doubts(found, config)]):
        yield f"This is only expected: {'; '.join(doubts)}."
    text = config.model_config.hf_text_config
    if not config.speculative_config and any(getattr(text, n, 0) for n in _MTP_FIELDS):
        yield (
            "The checkpoint has an MTP head that this command leaves unused. To use it: "
            """--speculative-config '{"method": "mtp", "num_speculative_tokens": 3}'"""
        )
    trust = " --trust-remote-code" * config.model_config.trust_remote_code
    yield "To measure the gain, run this on that device, with your engine's flags:"
    yield f"  vllm-zero bench {shlex.quote(found.model)}{trust}"


def _doubts(found: Verdict, config: VllmConfig) -> Iterator[str]:
    if found.skeleton is None:
        yield f"the model's layers could not be built here ({found.doubt})"
        return
    untested = {
        layers.backend.get_name()
        for layers in found.skeleton.attention
        if not is_served(builder := decoding_builder_class(layers.backend))
        or builder.__name__.startswith(_UNTESTED)
    }
    for module in found.skeleton.model.modules():
        if getattr(getattr(module, "impl", None), "vllm_flash_attn_version", 0) == 4:
            untested.add("FlashAttention 4")
    if config.parallel_config.world_size > 1:
        untested.add("more than one GPU")
    if untested:
        yield f"no test has run with {' or '.join(sorted(untested))}"
    speculation, target = config.speculative_config, config.model_config.model
    if speculation and speculation.model not in (None, target, speculation.method):
        yield "the drafter's own layers are judged only at start-up"
