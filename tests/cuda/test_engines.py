"""The CUDA path with other attention backends, with each drafter, and as a server."""

import pytest

from benchmarks.server import serve
from tests import models
from tests.cuda.engines import (
    PROMPTS,
    UNCOMPILED,
    assert_bursts_equal_stock_steps,
    cuda_engine,
    small_share,
)
from tests.e2e.test_speculation import speculation
from tests.engines import MAX_MODEL_LEN, greedy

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
    "name", ["eagle3", "near-copy", "eagle", "mtp", "ngram", "suffix"]
)
def test_each_drafter(tmp_path, name):
    target, config = speculation(name, tmp_path)
    config["num_speculative_tokens"] = K
    options = {} if name == "eagle3" else UNCOMPILED
    prompts = [*PROMPTS[:2], [7, 8, 9] * 4]
    with cuda_engine(target, speculative_config=config, **options) as engine:
        with engine.bursts_of(3, K):
            assert_bursts_equal_stock_steps(engine, greedy(24), prompts)
            assert engine.stats["proposed"] > 0
            assert engine.stats["accepted"] > 0 or name == "eagle3"
            if config["method"] not in ("ngram", "suffix"):  # Their filler differs.
                seeded = greedy(8, temperature=0.7, top_k=20, seed=1)
                assert_bursts_equal_stock_steps(engine, seeded, prompts)
        for drafts in (K // 2, 0):
            with engine.bursts_of(3, drafts):
                [answer] = engine.generate(prompts[:1], greedy(10))
            assert engine.stats["burst_tokens"] == 9
            assert max(models.transformers_gaps(target, prompts[0], answer.tokens)) < 0.3


def test_vllm_serve_answers_in_bursts(llama, tmp_path):
    flags = f"--dtype bfloat16 --max-num-seqs 4 --max-model-len {MAX_MODEL_LEN} "
    flags += f"--max-num-batched-tokens 64 --gpu-memory-utilization {small_share()}"
    with serve(llama, tmp_path, *flags.split()) as server:
        answers = server.greedy(PROMPTS, 20)
        assert len(server.processes()) > 1
        assert server.metric("vllm:zero_bursts_total") > 0
        stats = server.stats()
    assert stats["burst_tokens"] > 40
    assert stats["fallbacks"] == {}
    assert "[mock GPU]" not in server.log.read_text()
    for prompt, tokens in zip(PROMPTS, answers, strict=True):
        assert max(models.transformers_gaps(llama, prompt, tokens)) < 0.3


def test_the_cpus_quantisation_is_refused_by_name(llama):
    with pytest.raises(ValueError, match=r"zero_int4 quantization runs only on .* CPU"):
        cuda_engine(llama, quantization="zero_int4")
