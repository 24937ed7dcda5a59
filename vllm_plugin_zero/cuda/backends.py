"""Finds an attention backend that bursts, where the one that vLLM chose does not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_plugin_zero.engine.models import Attention, bursts, described
from vllm_plugin_zero.hijack import Original, hijacked
from vllm_plugin_zero.upstream.attention import forget_chosen_backends

# A kind of layer's selector config and number of heads, and the backend that vLLM chose.
Demand = tuple[Any, int | None, str]


@contextmanager
def noting_demands() -> Iterator[list[Demand]]:
    """Record the attention backend that each layer asks for."""
    demands: list[Demand] = []

    def note(
        original: Original,
        cls: type,
        selected_backend: Any,
        attn_selector_config: Any,
        num_heads: int | None = None,
    ) -> str:
        path = original(cls, selected_backend, attn_selector_config, num_heads)
        demands.append((attn_selector_config, num_heads, path))
        return path

    forget_chosen_backends()
    platform, reason = type(current_platform), "suggest an attention backend that bursts"
    with hijacked(platform, "get_attn_backend_cls", note, mode="wrap", reason=reason):
        yield demands


def way_round(
    config: VllmConfig, attention: list[Attention], demands: list[Demand]
) -> str:
    """A sentence with the flag for vLLM's next choice that suits every layer."""
    blocked = {layers.backend for layers in attention if not bursts(config, layers)}
    # A backend that the model names or derives itself does not follow the flag.
    if not blocked or blocked - {resolve_obj_by_qualname(path) for *_, path in demands}:
        return ""
    capability, valid = current_platform.get_device_capability(), []
    with set_current_vllm_config(config):
        for wishes, heads, _ in demands:
            found, _ = current_platform.get_valid_backends(capability, wishes, heads)
            valid.append({each.backend.name: each.backend_class for each in found})
        caches = [layers.cache for layers in attention if layers.backend in blocked]
        for flag, backend in valid[0].items():
            if all(flag in own for own in valid) and all(
                bursts(config, described(backend, cache)) for cache in caches
            ):
                return f". With --attention-backend {flag} it can burst."
    return ""
