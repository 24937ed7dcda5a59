"""Amends the metadata that vLLM builds for FlashAttention 3 in a stock step."""

from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.utils.platform_utils import num_compute_units
from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

from vllm_plugin_zero.hijack import Original, patches

# vLLM leaves torch 512 MiB beyond its measured peak, which fragmentation needs too.
MOST_BYTES = 128 << 20
# About this many queries, and keys, make one of the kernel's tiles.
_TILE = 128
# Where the tiles nearly fill the card, up to this many splits even out its last wave.
_BALANCING_SPLITS = 5


@patches(FlashAttentionMetadataBuilder, "build")
def _build(
    original: Original,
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


def limit_splits(builder: Any, metadata: Any) -> None:
    """Bound the kernel's scratch, a float32 copy of the step's output for each split.

    The kernel splits as if one request had the longest query and the longest context.
    Many short prompts beside a long context then take gigabytes that no profile saw, and
    with bursts, requests join in groups and booked tokens count as context.
    """
    # Layers with different windows have no `aot_schedule`, but a limit for graphs.
    is_version_3 = builder.aot_schedule or builder.max_num_splits
    if not is_version_3 or metadata.max_num_splits or not metadata.num_actual_tokens:
        return
    split_bytes = 4 * metadata.num_actual_tokens * builder.num_heads_q * builder.headdim
    fitting = max(MOST_BYTES // split_bytes, 1)
    if _expected_splits(builder, metadata) > fitting:
        # Without a tile schedule, the kernel makes its own for this number of splits.
        metadata.max_num_splits, metadata.scheduler_metadata = fitting, None


def _expected_splits(builder: Any, metadata: Any) -> int:
    """About as many as the kernel would choose: enough tiles to fill the card."""
    group = builder.num_heads_q // builder.num_heads_kv
    tiles = builder.num_heads_kv * cdiv(group * metadata.max_query_len, _TILE)
    processors = num_compute_units(builder.device.index)
    if tiles >= processors:
        return 1
    splits = max(cdiv(processors, tiles), _BALANCING_SPLITS)
    return min(splits, cdiv(metadata.max_seq_len, _TILE))
