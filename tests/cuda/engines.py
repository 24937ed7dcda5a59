"""Engines on the CUDA path, small enough for the mock GPU."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from tests.engines import Engine, greedy
from tests.models import random_prompts

PROMPTS = random_prompts([3, 15, 30])  # Three requests leave a padding row.
# vLLM's defaults, but for the sizes.
DEFAULTS = {
    "dtype": "bfloat16",
    "max_num_seqs": 4,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": None,
}
# Graphs without torch.compile, which takes most of a start-up's time.
UNCOMPILED = {
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    "kernel_config": {
        "enable_jit_warmup": False,
        "enable_cutedsl_warmup": False,
        "enable_flashinfer_autotune": False,
        "moe_backend": "triton",  # FlashInfer would download its kernels.
    },
    "gdn_prefill_backend": "triton",
    "kda_prefill_backend": "triton",
    "kda_decode_backend": "triton",
    "kv_cache_memory_bytes": 1 << 23,
}


def small_share():
    """A `gpu_memory_utilization` that leaves room for other tests' engines."""
    return (3 << 30) / torch.cuda.mem_get_info()[1]


def cuda_engine(model, drafts=False, **options):
    """Rounds draft by themselves only if asked to, since recording them takes time."""
    if not (drafts or options.get("speculative_config")):
        options["env"] = {"VLLM_ZERO_STOCK_DRAFTS": "1"} | dict(options.get("env", ()))
    return Engine(model, **DEFAULTS | {"gpu_memory_utilization": small_share()} | options)


@contextmanager
def caching_attention():
    """Attention keeps what it derives on its metadata, as FlashInfer's MLA does."""
    from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

    forward = FlashAttentionImpl.forward

    def caching(impl, layer, query, key, value, cache, metadata, *args, **kwargs):
        if metadata is not None and not hasattr(metadata, "gathered"):
            metadata.gathered = metadata.block_table = metadata.block_table.clone()
        return forward(impl, layer, query, key, value, cache, metadata, *args, **kwargs)

    with patch.object(FlashAttentionImpl, "forward", caching):
        yield


def assert_bursts_equal_stock_steps(engine, params=None, prompts=PROMPTS):
    """Both kinds of step pad a batch alike, so they run the same kernels."""
    params = params or greedy(20)
    with engine.stock_steps():
        expected = engine.generate(prompts, params)
    assert engine.generate(prompts, params) == expected
    assert engine.stats["burst_tokens"] > 0
    assert engine.stats["fallbacks"] == {}
    engine.assert_idle()
    engine.llm.reset_prefix_cache()
    return expected
