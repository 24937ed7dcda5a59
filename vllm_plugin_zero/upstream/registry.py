"""vLLM's registry of architectures, by what they are for."""

import sys
from abc import ABCMeta
from collections.abc import Callable
from typing import Any

from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models import registry
from vllm.v1.attention.backend import AttentionBackend
from vllm.v1.worker.gpu.model_states.interface import ModelState

from vllm_plugin_zero.hijack import apply_hijack

_KINDS = AttentionLayerBase, AttentionBackend, ModelState


def generating_architectures() -> list[str]:
    """From here on, vLLM inspects each in this process instead of starting another."""
    reason = "a process for each architecture would import vLLM hundreds of times"
    apply_hijack(registry, "_run_in_subprocess", _run_here, reason=reason)
    tables = (
        registry._TEXT_GENERATION_MODELS,
        registry._MULTIMODAL_MODELS,
        registry._TRANSFORMERS_SUPPORTED_MODELS,
    )
    return sorted({name for table in tables for name in table})


def _run_here(fn: Callable[[], Any]) -> Any:
    return fn()


def special_parts(architecture: str) -> list[str]:
    """The names of the classes in its modules that are more than plain attention."""
    model = registry.ModelRegistry.models[architecture].load_model_cls()
    # A model in `vllm.models` is a package. Elsewhere, its bases' modules belong to it.
    own = {base.__module__ for base in model.__mro__ if ".models." in base.__module__}
    packages = tuple(".".join(n.split(".")[:3]) + "." for n in own if "vllm.models." in n)
    own |= {name for name in [*sys.modules] if name.startswith(packages)}
    found = {
        value
        for name in own
        for value in vars(sys.modules[name]).values()
        if type(value) in (type, ABCMeta) and issubclass(value, _KINDS)
    }
    names = sorted(kind.__name__ for kind in found - {*_KINDS, Attention, MLAAttention})
    recurrent = getattr(model, "is_hybrid", False) or getattr(
        model, "is_attention_free", False
    )
    return names or ["recurrent layers"] * bool(recurrent)
