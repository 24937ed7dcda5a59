"""What would become of a model, told from its configuration alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

from vllm_plugin_zero import startup
from vllm_plugin_zero.cli.cards import CARDS, Card
from vllm_plugin_zero.cli.engine_flags import parse_serve

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# With the builders that `stages/core/attention.py` knows.
_BACKENDS = (
    *("FLASH_ATTN", "TRITON_ATTN", "FLASH_ATTN_MLA", "FLASHMLA", "FLASHINFER_MLA"),
    *("TOKENSPEED_MLA", "CUTLASS_MLA", "TRITON_MLA"),
)


class Verdict(NamedTuple):
    outcome: str  # "burst", "stock step" or "refused"
    reason: str
    warning: str | None = None


def judge(model: str, flags: Sequence[str]) -> Verdict:
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    from vllm_plugin_zero.cpu.quantization.schemes import AT_LOAD
    from vllm_plugin_zero.cpu.refusals import refusal_within
    from vllm_plugin_zero.engine.eligibility import config_blocker

    parsed = parse_serve(model, flags)
    graphs = None if _has_full_graphs(parsed) else "full CUDA graphs are off"
    try:
        arguments = AsyncEngineArgs.from_cli_args(parsed)
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:  # vLLM raises many kinds.
        if refusal := refusal_within(error):
            return Verdict("refused", refusal)
        if "gguf" in model.lower() or any(Path(model).glob("*.gguf")):
            return Verdict(
                "refused", "GGUF is unsupported. Use a safetensors checkpoint."
            )
        raise ValueError(f"vLLM cannot configure {model}: {error}") from None
    card = _card()
    warning, reason = _too_large(config, card), config_blocker(config)
    if card is not None:
        if config.model_config.quantization in AT_LOAD:
            return Verdict("refused", "that quantisation runs only on the CPU platform")
        reason = reason or _gpu_blocker(config, card) or graphs
    if reason is not None:
        return Verdict("stock step", reason, warning)
    reason = "nothing in its configuration prevents it; start-up checks the loaded model"
    return Verdict("burst", reason, warning)


def device_name() -> str:
    return card.name if (card := _card()) else "this machine's CPU"


def _card() -> Card | None:
    from vllm.platforms import current_platform as platform

    if startup.described_card is not None:
        return CARDS[startup.described_card]
    if not platform.is_cuda():
        return None
    name, major = platform.get_device_name(), platform.get_device_capability().major
    return Card(f"this machine's {name}", major, platform.get_device_total_memory())


def _has_full_graphs(arguments: Any) -> bool:
    """By the user's flags, since vLLM turns graphs off wherever there is no GPU."""
    from vllm.config import CUDAGraphMode

    if arguments.enforce_eager:  # Rounds then run unrecorded.
        return True
    if isinstance(mode := arguments.compilation_config.cudagraph_mode, CUDAGraphMode):
        return mode.decode_mode() == CUDAGraphMode.FULL
    return int(arguments.optimization_level) >= 2


def _gpu_blocker(config: "VllmConfig", card: Card) -> str | None:
    model, chosen = config.model_config, config.attention_config.backend
    if model.use_mla and getattr(model.hf_text_config, "index_topk", None):
        return "sparse MLA attention"
    fp8_cache = "fp8" in config.cache_config.cache_dtype
    backend = chosen.name if chosen else card.default_attention(model.use_mla, fp8_cache)
    # Only Blackwell has the FlashInfer kernel that needs no plan from the host.
    bursts = backend in _BACKENDS or (backend, card.major) == ("FLASHINFER", 10)
    return None if bursts else f"attention backend {backend}"


def _too_large(config: "VllmConfig", card: Card | None) -> str | None:
    memory = psutil.virtual_memory().total
    if card is not None:
        each = card.memory + config.offload_config.uva.cpu_offload_gb * (1 << 30)
        memory = each * config.parallel_config.world_size_across_dp
    if (weights := _weight_bytes(config.model_config)) <= memory:
        return None
    return f"its {weights / 1e9:.0f} GB of weights cannot fit in {memory / 1e9:.0f} GB"


def _weight_bytes(model: "ModelConfig") -> float:
    """A lower bound, which is 0 if transformers does not know the model."""
    import torch
    from transformers import AutoModel

    try:
        with torch.device("meta"):
            skeleton = AutoModel.from_config(model.hf_text_config)
    except Exception:  # An unknown or replaced config can raise anything.
        return 0
    size = model.dtype.itemsize
    if model.quantization is not None:
        size = 1 if model.quantization.endswith("8") else 0.5
    return size * skeleton.num_parameters()
