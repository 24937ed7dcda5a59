"""The models that cannot burst, judged by the classes that they are made of.

A worker asks this of its loaded model, and the doctor and the census of a skeleton.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.worker.gpu.model_states.mm_pruning import uses_multimodal_pruning

from vllm_plugin_zero.stages.core.attention import REBUILT, VIEWS
from vllm_plugin_zero.stages.core.lineage import step_class
from vllm_plugin_zero.stages.pipeline import STAGES

ATTENTION = "attention backend"  # How the reason starts if a backend is the cause.


class Attention(NamedTuple):
    """Layers that share a backend and a kind of KV cache."""

    backend: Any
    cache: KVCacheSpec
    # Whether its builder has set vLLM's flag for a refresh inside a graph.
    refreshes: bool


def decoding_builder_class(backend: Any) -> Any:
    """A model with images may pair two backends, and decodes with the causal one."""
    return getattr(backend, "causal_backend_cls", backend).get_builder_cls()


def described(backend: Any, cache: KVCacheSpec) -> Attention:
    """For layers without a builder to ask. Of the flags that depend on the engine, only
    FlashInfer's follows from no option: Blackwell alone has a kernel without a plan."""
    plans = decoding_builder_class(backend).__name__ == "FlashInferMetadataBuilder"
    blackwell = current_platform.is_device_capability_family(100)
    return Attention(backend, cache, blackwell or not plans)


def model_blocker(
    config: VllmConfig,
    model: torch.nn.Module,
    state: type,
    attention: Sequence[Attention],
) -> str | None:
    """`attention` has the drafter's layers too."""
    if not is_served(state):
        return f"model with its own step logic ({step_class(state).__name__})"
    # What such a subclass sets up is a fused decode with state of its own on the host.
    extra = config.additional_config
    backend = extra.get("decode_backend") if isinstance(extra, dict) else None
    if step_class(state) is not state and backend == "latency_specialized":
        return "decode_backend latency_specialized"
    if config.model_config.uses_mrope and uses_multimodal_pruning(
        config.model_config, model
    ):
        return "pruned video tokens"
    for layers in attention:
        if not bursts(config, layers):
            return f"{ATTENTION} {backend_name(layers.backend)}"
    return next(filter(None, (stage.model_blocker(model) for stage in STAGES)), None)


def backend_name(backend: Any) -> str:
    """A derived backend inherits `get_name`, which would name its base."""
    return backend.get_name() if "get_name" in vars(backend) else backend.__name__


def bursts(config: VllmConfig, layers: Attention) -> bool:
    needed = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    if config.num_speculative_tokens:
        needed = AttentionCGSupport.UNIFORM_BATCH
    return _can_refresh(config, layers) and can_record(config, layers, needed)


def _can_refresh(config: VllmConfig, layers: Attention) -> bool:
    """Whether rounds can keep the metadata of these layers up to date."""
    builder = decoding_builder_class(layers.backend)
    own = step_class(builder)
    # A subclass that changes only `build` inherits a refresh that knows nothing of that.
    if "update_draft_decode_metadata" not in vars(own) or own.__name__ in REBUILT + VIEWS:
        return is_served(builder)
    return layers.refreshes and (not config.num_speculative_tokens or is_served(builder))


def can_record(config: VllmConfig, layers: Attention, needed: AttentionCGSupport) -> bool:
    if config.model_config.enforce_eager or not current_platform.is_cuda():
        return True
    builder = decoding_builder_class(layers.backend)
    with set_current_vllm_config(config):
        return builder.get_cudagraph_support(config, layers.cache).value >= needed.value


def is_served(kind: type) -> bool:
    return any(step_class(kind).__name__ in stage.serves for stage in STAGES)
