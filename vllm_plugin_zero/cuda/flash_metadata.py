"""Amends the metadata that vLLM builds for FlashAttention 3 in a stock step."""

from collections.abc import Callable
from typing import Any

from vllm_plugin_zero.cuda.split_scratch import limit_splits
from vllm_plugin_zero.hijack import apply_hijack


def install() -> None:
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

    reason = "fit FlashAttention 3's tile schedule to graphs, and its splits to memory"
    apply_hijack(
        FlashAttentionMetadataBuilder, "build", _build, mode="wrap", reason=reason
    )


def _build(
    original: Callable[..., Any],
    self: Any,
    common_prefix_len: int,
    common_attn_metadata: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    common = _as_captured(self, common_attn_metadata)
    metadata = original(self, common_prefix_len, common, *args, **kwargs)
    limit_splits(self, metadata)
    return metadata


def _as_captured(builder: Any, common: Any) -> Any:
    """A graph expects the tile schedule's layout for `max_model_len`. The layout differs
    if every context is shorter than the sliding window, so claim that length."""
    if (
        builder.aot_sliding_window not in (None, (-1, -1))
        and builder.use_full_cuda_graph
        and common.num_actual_tokens <= (builder.max_cudagraph_size or 0)
    ):
        return common.replace(max_seq_len=builder.model_config.max_model_len)
    return common
