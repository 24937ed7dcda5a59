"""What the CPU platform cannot run, said in one line with the way round."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_plugin_zero.cpu.quantization.schemes import unsupported_scheme
from vllm_plugin_zero.hijack import apply_hijack

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# Recurrent families that run: with short convolutions or Qwen's gated delta rule.
_RECURRENT = "lfm2", "qwen3_5", "qwen3_next"
_ELSEWHERE = "Use a GPU, or vLLM's own CPU build."
# Connectors that copy between a GPU's memory and the host's.
_OFFLOADING = "OffloadingConnector", "SimpleCPUOffloadConnector"
_raised: set[str] = set()


def refusal(feature: str, way_round: str = _ELSEWHERE) -> ValueError:
    reason = "print a refusal without its traceback"
    apply_hijack(sys, "excepthook", _print_briefly, mode="wrap", reason=reason)
    _raised.add(
        text := f"{feature} cannot run on vllm-plugin-zero's CPU platform. {way_round}"
    )
    return ValueError(text)


def refusal_within(error: BaseException) -> str | None:
    """vLLM's configuration classes wrap an error in one of their own."""
    return next((text for text in _raised if text in str(error)), None)


def _print_briefly(original: Callable[..., None], *exception: Any) -> None:
    if (text := refusal_within(exception[1])) is None:
        original(*exception)
    else:
        print(f"Error: {text}", file=sys.stderr)


def is_gguf(model: str) -> bool:
    """For a file, a folder, or a hub name such as `owner/Model-GGUF:Q4_K_M`."""
    if Path(model).is_dir():
        suffixes = {path.suffix for path in Path(model).iterdir()}
        return ".gguf" in suffixes and not suffixes & {".safetensors", ".bin"}
    return bool(re.search(r"[-_.]gguf(:\w+)?$", model, re.IGNORECASE))


def refuse_gguf() -> None:
    """vLLM would fail to read it as JSON, before any platform sees the configuration."""
    from vllm.engine import arg_utils

    name, reason = "maybe_override_with_speculators", "it is the first to read a model"
    apply_hijack(arg_utils, name, _unless_gguf, mode="wrap", reason=reason)


def _unless_gguf(
    original: Callable[..., Any], model: str, *args: Any, **kwargs: Any
) -> Any:
    if is_gguf(model):
        raise refusal("A GGUF checkpoint", "Use a safetensors checkpoint.")
    return original(model, *args, **kwargs)


def check(config: "VllmConfig") -> None:
    """Raise for all that can be told from the configuration."""
    # Imported late: this module loads before vLLM can be imported.
    from vllm import envs

    from vllm_plugin_zero.upstream import contract

    if (model := config.model_config) is None:
        return
    if entry := contract.breach("cpu", config):
        raise refusal(
            f"With this vLLM's changed {entry}, {entry.feature}",
            "Upgrade the plugin, or install the first vLLM of this release.",
        )
    parallel, cache, name = (
        config.parallel_config,
        config.cache_config,
        model.architecture,
    )
    text, speculation = model.hf_text_config, config.speculative_config
    recurrent = model.is_hybrid or model.is_attention_free
    leave_out = "Leave that option out."
    transfer = config.kv_transfer_config
    larger_cache = (
        "The KV cache is in host memory already: raise --kv-cache-memory-bytes."
    )
    checks = [
        (
            recurrent and not text.model_type.startswith(_RECURRENT),
            f"{name}, which has state-space layers,",
            _ELSEWHERE,
        ),
        (model.is_encoder_decoder, f"{name}, an encoder-decoder model,", _ELSEWHERE),
        (model.use_mla, f"{name}, which has MLA attention,", _ELSEWHERE),
        (
            text.model_type.startswith("muse_spark"),
            f"{name}, whose layers vLLM has only for GPUs,",
            "Use a GPU.",
        ),
        (model.uses_alibi, f"{name}, which has ALiBi attention,", _ELSEWHERE),
        (
            # vLLM's own implementation would ignore the window.
            text.model_type in ("qwen3", "qwen3_moe")
            and len(set(getattr(text, "layer_types", None) or ())) > 1
            and not model.using_transformers_backend(),
            f"{name} with a sliding window in only some layers",
            "Pass --model-impl transformers.",
        ),
        (model.is_moe and config.lora_config, "LoRA on a mixture of experts", leave_out),
        (
            model.is_moe and parallel.enable_expert_parallel,
            "expert parallelism",
            "Use tensor parallelism alone.",
        ),
        (
            model.is_moe and parallel.data_parallel_size > 1,
            "data parallelism with experts",
            "Use tensor parallelism alone.",
        ),
        (
            cache.cache_dtype not in ("auto", "bfloat16", "float16"),
            f"the KV cache dtype {cache.cache_dtype}",
            leave_out,
        ),
        # vLLM turns this option into a connector only after this check.
        (cache.kv_offloading_size is not None, "--kv-offloading-size", larger_cache),
        *(
            (transfer and transfer.has_connector(connector), connector, larger_cache)
            for connector in _OFFLOADING
        ),
        # The CPU's own allocator stands in for cumem, the default.
        (
            model.sleep_mode_backend != "cumem",
            f"the sleep mode backend {model.sleep_mode_backend}",
            leave_out,
        ),
        (envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT", "Unset it, or use a GPU."),
        (model.enable_nccl_comm_suspend, "suspending NCCL communicators", leave_out),
        (
            speculation and speculation.enable_adaptive_verification,
            "adaptive verification",
            leave_out,
        ),
        (
            parallel.distributed_executor_backend == "ray",
            "the Ray executor",
            "Pass --distributed-executor-backend mp.",
        ),
        (
            parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "context parallelism",
            leave_out,
        ),
    ]
    for each in filter(None, (model, speculation and speculation.draft_model_config)):
        if scheme := unsupported_scheme(each):
            way_round = (
                "Use a 16-bit checkpoint, with --quantization zero_int8 if you like."
            )
            raise refusal(scheme, way_round)
    backend = config.attention_config.backend
    if backend is not None and backend.name != "CUSTOM":
        raise refusal(f"the attention backend {backend.name}", leave_out)
    for applies, feature, way_round in checks:
        if applies:
            raise refusal(feature, way_round)
