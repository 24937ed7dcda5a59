"""What would become of a model, told from its configuration alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import psutil

from vllm_plugin_zero.cli.cards import CARDS
from vllm_plugin_zero.cli.engine_flags import parse_serve

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

# With the builders that `stages/attention.py` knows.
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
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    from vllm_plugin_zero.cpu.refusals import refusal_within
    from vllm_plugin_zero.engine.eligibility import config_blocker

    parsed = parse_serve(model, flags)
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
    warning, reason = _too_large(config), config_blocker(config)
    if reason is None and current_platform.is_cuda():
        reason = _gpu_blocker(config)
    if reason is not None:
        return Verdict("stock step", reason, warning)
    reason = "nothing in its configuration prevents it; start-up checks the loaded model"
    return Verdict("burst", reason, warning)


def device_name() -> str:
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        return "this machine's CPU"
    return current_platform.get_device_name()


def _gpu_blocker(config: "VllmConfig") -> str | None:
    from vllm.config import CUDAGraphMode
    from vllm.platforms import current_platform

    model, mode = config.model_config, config.compilation_config.cudagraph_mode
    if not model.enforce_eager and mode.decode_mode() != CUDAGraphMode.FULL:
        return "full CUDA graphs are off"
    if model.use_mla and getattr(model.hf_text_config, "index_topk", None):
        return "sparse MLA attention"
    major = current_platform.get_device_capability().major
    card = next((c for c in CARDS.values() if c.capability[0] == major), CARDS["a100"])
    backend = card.mla if model.use_mla else card.attention
    if config.attention_config.backend is not None:
        backend = config.attention_config.backend.name
    elif (
        backend == "FLASH_ATTN" and major < 9 and "fp8" in config.cache_config.cache_dtype
    ):
        backend = "FLASHINFER"
    # Only Blackwell has the FlashInfer kernel that needs no plan from the host.
    bursts = backend in _BACKENDS or (backend, major) == ("FLASHINFER", 10)
    return None if bursts else f"attention backend {backend}"


def _too_large(config: "VllmConfig") -> str | None:
    from vllm.platforms import current_platform

    memory = psutil.virtual_memory().total
    if not current_platform.is_cpu():
        each = current_platform.get_device_total_memory()
        each += config.offload_config.uva.cpu_offload_gb * (1 << 30)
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
    except Exception:  # So can a config that vLLM has replaced with its own.
        return 0
    size = model.dtype.itemsize
    if model.quantization is not None:
        size = 1 if model.quantization.endswith("8") else 0.5
    return size * skeleton.num_parameters()
