"""Whether a model's weights fit in the memory that vLLM may use."""

import psutil
import torch
from transformers import AutoModel
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit
from vllm.utils.mem_constants import GiB_bytes

from vllm_plugin_zero.cli.skeleton import Skeleton


def weigh(config: VllmConfig, skeleton: Skeleton | None) -> tuple[bool, str]:
    """False if they cannot fit, and a sentence with the figures."""
    parallel, cache = config.parallel_config, config.cache_config
    offload = config.offload_config
    if config.engram_config or offload.prefetch.offload_group_size:
        return True, "Not judged, because some stay in host memory."
    # Data-parallel ranks share the experts out, and each holds all of a dense model.
    ranks = parallel.data_parallel_size if config.model_config.is_moe else 1
    ranks *= parallel.pipeline_parallel_size
    if skeleton is not None:
        needed, bound = _held_bytes(skeleton.model) / ranks, ""
    elif least := _least_bytes(config.model_config):
        needed, bound = least / ranks / parallel.tensor_parallel_size, "at least "
    else:
        return True, "Not judged, because the model's size is unknown."
    if current_platform.is_cuda():
        memory, place = current_platform.get_device_total_memory(), "GPU"
        needed = max(needed - offload.uva.cpu_offload_gb * GiB_bytes, 0)
    else:
        memory, place = psutil.virtual_memory().total, "worker"
        memory = min(memory, get_cgroup_memory_limit() or memory) / parallel.world_size
    if reserved := cache.kv_cache_memory_bytes:  # vLLM then ignores the utilization.
        room, flag = max(memory - reserved, 0), "--kv-cache-memory-bytes"
    else:
        share = cache.resolved_gpu_memory_utilization
        room, flag = memory * share, f"--gpu-memory-utilization {share:g}"
    figures = (
        f"Each {place} needs {bound}{needed / GiB_bytes:.1f} GiB for them, and {flag} "
        f"leaves it {room / GiB_bytes:.1f} GiB."
    )
    if needed < room:
        return True, f"They {'should ' * bool(bound)}fit. {figures}"
    return False, f"{figures} Use a quantised checkpoint, or more GPUs with -tp."


def _held_bytes(model: torch.nn.Module) -> float:
    sizes: dict[int, float] = {}  # By identity, since tied weights are held once.
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        for weight in layer.parameters(recurse=False):
            sizes[id(weight)] = weight.nbytes
            if getattr(method, "uses_meta_device", False):  # It quantises as it loads.
                sizes[id(weight)] = weight.numel() / (1 + ("4" in type(method).__name__))
    return sum(sizes.values())


def _least_bytes(model: ModelConfig) -> float:
    """A lower bound, which is 0 if transformers does not know the model."""
    try:
        with torch.device("meta"):
            built = AutoModel.from_config(model.hf_text_config, trust_remote_code=False)
    except Exception:  # An unknown or replaced config can raise anything.
        return 0
    size = model.dtype.itemsize
    if model.quantization is not None:
        size = 1 if model.quantization.endswith("8") else 0.5
    return size * built.num_parameters()
