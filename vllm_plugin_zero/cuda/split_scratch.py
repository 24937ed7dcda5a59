"""Bounds the memory that FlashAttention 3 takes in a large stock step.

To keep all multiprocessors busy, it cuts contexts into splits, each with a float32 copy
of the whole step's output. It picks their number as if the step held one request, with
the longest query and the longest context. So many short prompts beside one long context
can take gigabytes, which vLLM's memory profile never sees. Bursts make such steps more
likely: requests join in groups, and booked tokens count as context.
"""

from typing import Any

from vllm.utils.math_utils import cdiv
from vllm.utils.platform_utils import num_compute_units

# vLLM leaves torch 512 MiB beyond its measured peak, which fragmentation needs too.
MOST_BYTES = 128 << 20
# About this many queries, and keys, make one of the kernel's tiles.
_TILE = 128
# Where the tiles nearly fill the card, up to this many splits even out its last wave.
_BALANCING_SPLITS = 5


def limit_splits(builder: Any, metadata: Any) -> None:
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
