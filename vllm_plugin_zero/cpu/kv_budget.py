"""How much memory one worker's KV cache gets."""

import os

import psutil
from vllm.config import VllmConfig
from vllm.utils import cpu_resource_utils as resources
from vllm.utils.mem_constants import GiB_bytes

_DEFAULT_BYTES = GiB_bytes


def kv_cache_bytes(config: VllmConfig, token_bytes: int) -> int:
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

    request = (config.model_config.max_model_len + 2 * cache.block_size) * token_bytes
    useful = request * config.scheduler_config.max_num_seqs
    if config.model_config.is_hybrid:  # `token_bytes` leaves out its recurrent states.
        useful = _DEFAULT_BYTES
    modest = min(_DEFAULT_BYTES, useful, resources.get_available_memory() // workers)
    share = int(total * cache.resolved_gpu_memory_utilization) // workers - resident
    return max(min(max(modest, request), share, most), 0)


def _requested_space() -> int:
    text = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip()
    if text and not text.isdecimal():
        raise ValueError(f"VLLM_CPU_KVCACHE_SPACE={text!r} must be a whole number of GiB")
    return int(text or 0) * GiB_bytes
