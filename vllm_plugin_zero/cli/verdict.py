"""What would become of a model, told from its configuration alone."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm_plugin_zero import startup
from vllm_plugin_zero.cli.engine_flags import parse_serve, refusal_of
from vllm_plugin_zero.hijack import hijacked

if TYPE_CHECKING:
    from vllm.config import VllmConfig

    from vllm_plugin_zero.cli.skeleton import Skeleton


class Verdict(NamedTuple):
    outcome: str  # "burst", "stock step" or "refused"
    reason: str
    doubt: str | None = None  # Why the model's own classes could not be judged.
    model: str = ""
    config: "VllmConfig | None" = None
    skeleton: "Skeleton | None" = None


def prepare(card: str | None) -> None:
    """Before vLLM is imported. `card` is a key of `CARDS`, or None for this machine."""
    startup.described_card = card
    os.environ["VLLM_ZERO_OVERHEAD"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    # Kernel libraries warn of the missing GPU as vLLM imports them.
    logging.captureWarnings(True)
    logging.getLogger("torch.utils.cpp_extension").disabled = True


def judge(words: Sequence[str]) -> Verdict:
    """For what follows `vllm serve`."""
    from vllm.platforms import current_platform

    from vllm_plugin_zero.cpu.quantization.schemes import AT_LOAD
    from vllm_plugin_zero.engine.eligibility import config_blocker

    model = (parsed := parse_serve(words)).model
    try:
        config = _configure(parsed)
    except Exception as error:  # vLLM raises many kinds.
        if refusal := refusal_of(model, error):
            return Verdict("refused", refusal, model=model)
        raise ValueError(f"vLLM cannot configure {model}: {error}") from None
    found = Verdict("burst", config_blocker(config) or "", model=model, config=config)
    if current_platform.is_cuda() and config.model_config.quantization in AT_LOAD:
        reason = "that quantisation runs only on the CPU platform"
        return Verdict("refused", reason, model=model)
    if current_platform.is_cuda() and not found.reason:
        found = _on_a_gpu(config, found)
    if found.reason:
        return found._replace(outcome="stock step")
    return found._replace(reason="nothing in its configuration prevents it")


def _configure(parsed: Any) -> "VllmConfig":
    from vllm import AsyncEngineArgs
    from vllm.config import ReasoningConfig
    from vllm.reasoning import ReasoningParserManager
    from vllm.usage.usage_lib import UsageContext

    if parsed.reasoning_parser and not parsed.reasoning_parser_plugin:
        ReasoningParserManager.get_reasoning_parser(parsed.reasoning_parser)
    with hijacked(
        ReasoningConfig,
        "initialize_token_ids",
        lambda self, model_config: None,
        reason="it loads the tokenizer, which a folder may lack and no verdict needs",
    ):
        arguments = AsyncEngineArgs.from_cli_args(parsed)
        return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _on_a_gpu(config: "VllmConfig", found: Verdict) -> Verdict:
    from vllm_plugin_zero.cli.skeleton import build_skeleton
    from vllm_plugin_zero.engine.eligibility import graphs_blocker

    if reason := graphs_blocker(config):
        return found._replace(reason=reason)
    try:
        skeleton = build_skeleton(config)
    except Exception as error:  # A model's own code can raise anything.
        return found._replace(doubt=one_line(error))
    return found._replace(reason=skeleton.blocker or "", skeleton=skeleton)


def one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def device_name() -> str:
    from vllm.platforms import current_platform as platform

    return (
        f"an {platform.get_device_name()}" if platform.is_cuda() else "this machine's CPU"
    )
