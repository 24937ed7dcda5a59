"""How much memory one worker's KV cache gets."""

import os
from collections.abc import Iterable

import psutil
from vllm.config import VllmConfig
from vllm.utils import cpu_resource_utils as resources
from vllm.utils.math_utils import cdiv
from vllm.utils.mem_constants import GiB_bytes
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

_DEFAULT_BYTES = GiB_bytes


def request_bytes(config: VllmConfig, layers: Iterable[KVCacheLayerConfig]) -> int:
    """Enough for one request of full length, with two blocks to spare.

    A recurrent layer holds a state for each draft. A layer that needs less than full
    attention does counts as that, which pays for the padding of vLLM's layer groups.
    """
    total, length = 0, config.model_config.max_model_len
    for layer in layers:
        page = layer.spec.page_size_bytes
        as_full_attention = cdiv(length, layer.spec.block_size) * page
        total += max(layer.max_memory_usage_bytes(config), as_full_attention) + 2 * page
    return total


def kv_cache_bytes(config: VllmConfig, request: int) -> int:
    """The user's figure, or else a modest one, within a container's limit too."""
    cache, workers = config.cache_config, config.parallel_config.local_world_size
    host, resident = psutil.virtual_memory(), psutil.Process().memory_info().rss
    total = min(host.total, resources.get_cgroup_memory_limit() or host.total)
    # A container's usage counts cached files, such as the checkpoint just read, which
    # give way to allocations. So it may shrink the cache, but never refuses one.
    most = max(min(host.available, total - workers * resident), 0) // workers

    if wanted := cache.kv_cache_memory_bytes or _requested_space():
        if wanted > most:
            raise ValueError(
                f"a KV cache of {wanted / GiB_bytes:.1f} GiB was asked for, but only "
                f"{most / GiB_bytes:.1f} GiB of memory is available"
            )
        resources.check_cgroup_memory_available(workers * wanted, "the KV cache")
        return wanted

    useful = request * config.scheduler_config.max_num_seqs
    modest = min(_DEFAULT_BYTES, useful, resources.get_available_memory() // workers)
    share = int(total * cache.resolved_gpu_memory_utilization) // workers - resident
    return max(min(max(modest, request), share, most), 0)


def _requested_space() -> int:
    text = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"VLLM_CPU_KVCACHE_SPACE={text!r} must be a whole number of GiB")
    return int(text or 0) * GiB_bytes
