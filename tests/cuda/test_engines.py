"""The CUDA path with other attention backends, and with each drafter."""

import weakref
from unittest.mock import patch

import pytest
import torch
from vllm.distributed import destroy_model_parallel

from tests import models
from tests.cuda.engines import (
    PROMPTS,
    UNCOMPILED,
    assert_bursts_equal_stock_steps,
    caching_attention,
    cuda_engine,
)
from tests.e2e.test_speculation import COOLER_DRAFTS, speculation
from tests.engines import greedy, needs_draft_temperature, slow
from tests.families.shapes import FAMILIES

pytestmark = pytest.mark.gpu
K = 2


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("FLASH_ATTN", {"attention_config": {"flash_attn_version": 2}}),
        ("FLASH_ATTN", {"enforce_eager": True, "kv_cache_memory_bytes": None}),
        ("TRITON_ATTN", {"dtype": "float32", "async_scheduling": False}),
    ],
    ids=["flash-attention-2", "eager", "triton-float32-sync"],
)
def test_attention(tmp_path, backend, options):
    model = models.save_model(tmp_path, "qwen3")
    with cuda_engine(model, **UNCOMPILED | options) as engine:
        assert engine.runner.attn_groups[0][0].backend.get_name() == backend
        assert_bursts_equal_stock_steps(engine, greedy(8))


@pytest.mark.parametrize(
    "name", ["eagle3", "near-copy", slow("eagle"), slow("mtp"), "ngram", "suffix"]
)
def test_each_drafter(tmp_path, name):
    target, config = speculation(name, tmp_path)
    config["num_speculative_tokens"] = K
    options = {} if name == "eagle3" else UNCOMPILED
    prompts = [*PROMPTS[:2], [7, 8, 9] * 4]
    with (
        caching_attention(),
        cuda_engine(target, speculative_config=config, **options) as engine,
    ):
        with engine.bursts_of(3, K):
            # The EAGLE-3 head knows only the even tokens.
            allowed = [*range(0, models.VOCAB, 2)] if name == "eagle3" else None
            params = greedy(24, allowed_token_ids=allowed)
            assert_bursts_equal_stock_steps(engine, params, prompts)
            assert 0 < engine.stats["accepted"] <= engine.stats["proposed"]
            if config["method"] not in ("ngram", "suffix"):  # Their filler differs.
                seeded = greedy(8, temperature=0.7, top_k=20, seed=1)
                assert_bursts_equal_stock_steps(engine, seeded, prompts)
        for drafts in (K // 2, 0):
            with engine.bursts_of(3, drafts):
                [answer] = engine.generate(prompts[:1], greedy(10))
            assert engine.stats["burst_tokens"] == 9
            assert max(models.transformers_gaps(target, prompts[0], answer.tokens)) < 0.3


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        ("DeepSeek-V3", "FLASH_ATTN_MLA"),
        ("DeepSeek-V3", "TRITON_MLA"),
        ("Nemotron-H", None),
    ],
)
def test_drafts_with_mla_and_mamba_2(tmp_path, family, backend):
    config = {"method": "ngram", "num_speculative_tokens": K, "prompt_lookup_min": 1}
    options = UNCOMPILED | {"speculative_config": config, "attention_backend": backend}
    options |= {"max_num_batched_tokens": 256, "kv_cache_memory_bytes": 1 << 25}
    destroy_model_parallel()  # The groups of a dense engine have none for experts.
    with (
        cuda_engine(FAMILIES[family](tmp_path), **options) as engine,
        engine.bursts_of(3, K),
    ):
        params = greedy(16, allowed_token_ids=[7, 8, 9])  # So that some drafts are right.
        assert_bursts_equal_stock_steps(engine, params)
    assert 0 < engine.stats["accepted"] < engine.stats["proposed"]


@pytest.mark.mock_gpu
def test_a_stale_tile_schedule_for_mla_is_noticed(tmp_path):
    destroy_model_parallel()
    with (
        patch("vllm_plugin_zero.stages.core.attention.rebuild_mla_decode"),
        cuda_engine(
            FAMILIES["DeepSeek-V3"](tmp_path), bursts=False, **UNCOMPILED
        ) as engine,
    ):
        assert engine.runner.blocker
    from tests.mock_gpu.native import take_violations

    assert "the tile schedule is stale" in "".join(take_violations())


@needs_draft_temperature
def test_drafts_at_a_temperature_of_their_own(tmp_path):
    target, config = speculation("near-copy", tmp_path)
    config |= {"num_speculative_tokens": K} | COOLER_DRAFTS
    with cuda_engine(target, speculative_config=config, **UNCOMPILED) as engine:
        assert_bursts_equal_stock_steps(engine, greedy(16, temperature=1.5, seed=1))
        assert 0 < engine.stats["accepted"] < engine.stats["proposed"]


def test_a_larger_stock_batch_frees_nothing_that_a_round_writes(llama):
    """vLLM's top-k kernel replaces its scratch buffers when it needs larger ones."""
    from vllm.v1.sample.ops import topk_topp_triton

    from vllm_plugin_zero.cuda.worker import ZeroCudaRunner
    from vllm_plugin_zero.upstream.sampler import top_k_scratch

    graphs = {"decode_cudagraph_capture_request_sizes": [1]}
    options = UNCOMPILED | {
        "compilation_config": UNCOMPILED["compilation_config"] | graphs
    }
    params = greedy(4, temperature=1, top_k=5, top_p=0.9, seed=1)
    start, recorded = ZeroCudaRunner.start_executor, []

    def start_without_scratch(runner, *args):
        topk_topp_triton.reset_buffer_cache()  # Start-up has sized it generously.
        start(runner, *args)
        recorded.extend((weakref.ref(t), t.data_ptr()) for t in top_k_scratch())

    with (
        patch.object(ZeroCudaRunner, "start_executor", start_without_scratch),
        cuda_engine(llama, **options) as engine,
    ):
        expected = engine.generate(PROMPTS, params)
        assert "batch too large" in engine.stats["fallbacks"]
        assert {at for _, at in recorded} - {t.data_ptr() for t in top_k_scratch()}
        assert all(tensor() is not None for tensor, _ in recorded)
        assert engine.generate(PROMPTS[:1], params) == expected[:1]
        assert engine.stats["burst_tokens"] == 3


def test_short_prompts_beside_a_long_context_take_bounded_memory(tmp_path):
    from vllm.v1.attention.backends import flash_attn

    from vllm_plugin_zero.cuda import flash_metadata

    if flash_attn.get_flash_attn_version() != 3:
        pytest.skip("needs FlashAttention 3")
    attend, taken, limit = flash_attn.flash_attn_varlen_func, [], 1 << 16

    def measuring(*args, **kwargs):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        attend(*args, **kwargs)
        taken.append(torch.cuda.max_memory_allocated() - before)

    def run(most_bytes):
        taken.clear()
        with (
            patch.object(flash_metadata, "MOST_BYTES", most_bytes),
            patch.object(flash_attn, "flash_attn_varlen_func", measuring),
        ):
            answers = engine.generate(prompts, greedy(4))
        assert engine.stats["burst_tokens"] > 0
        for prompt, answer in zip(prompts, answers, strict=True):
            assert max(models.transformers_gaps(model, prompt, answer.tokens)) < 0.3
        return max(taken)

    # A step of the short prompts is one tile, which even the mock's small card splits.
    shape = {"max_position_embeddings": 2048, "num_key_value_heads": 1}
    model = models.save_model(tmp_path, "qwen3", **shape)
    prompts = models.random_prompts([1290, 30, 30, 30])
    options = {"max_model_len": 1536, "max_num_batched_tokens": 160}
    with cuda_engine(
        model, enable_prefix_caching=False, **UNCOMPILED | options
    ) as engine:
        # If this fails, vLLM bounds the splits itself and the patch can go.
        assert run(most_bytes=1 << 40) > limit
        assert run(most_bytes=limit) < limit


def test_the_cpus_quantisation_is_refused_by_name(llama):
    with pytest.raises(ValueError, match=r"zero_int4 quantization runs only on .* CPU"):
        cuda_engine(llama, quantization="zero_int4")
