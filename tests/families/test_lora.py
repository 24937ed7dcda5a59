"""Batches that mix adapters burst, and adapters may come and go between bursts."""

from functools import partial

import pytest
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from benchmarks.soak.oracle import TARGETS, save_adapter
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import Engine, greedy
from tests.models import random_prompts, transformers_gaps

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, **UNCOMPILED) if CUDA else Engine
PROMPTS = random_prompts([4, 9, 6])
TOKENS = 12
NEAR_TIE = 0.3 if CUDA else 0  # LoRA on CUDA needs 16 bits.


@pytest.fixture(scope="module")
def engine(llama):
    options = {"max_loras": 2, "max_num_seqs": 4, "enable_prefix_caching": False}
    with start(
        llama,
        enable_lora=True,
        lora_target_modules=[*TARGETS, "k_proj", "gate_proj"],
        **options,
    ) as engine:
        yield engine


def answers(engine, adapters):
    prompts = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    with engine.counting():
        outputs = engine.llm.generate(prompts, greedy(TOKENS), lora_request=adapters)
    return [list(output.outputs[0].token_ids) for output in outputs]


def test_mixed_batches_while_adapters_are_loaded_evicted_and_replaced(
    engine, llama, tmp_path
):
    merged = {
        seed: save_adapter(tmp_path / str(seed), llama, seed) for seed in range(1, 4)
    }

    def adapter(number, seed, **options):
        return LoRARequest(str(number), number, str(tmp_path / str(seed)), **options)

    batches = [
        ([None, None, None], [None, None, None]),
        ([adapter(1, 1), None, adapter(2, 2)], [1, None, 2]),
        ([adapter(3, 3), adapter(3, 3), adapter(1, 1)], [3, 3, 1]),  # Evicts 2.
        ([None, adapter(1, 2, load_inplace=True), None], [None, 2, None]),
        ([None, None, None], [None, None, None]),
    ]
    seen = []
    for adapters, seeds in batches:
        seen.append(ours := answers(engine, adapters))
        assert engine.stats["burst_tokens"] >= 3 * (TOKENS - 2)
        assert engine.stats["fallbacks"] == {}
        with engine.stock_steps():
            assert answers(engine, adapters) == ours
        for prompt, seed, tokens in zip(PROMPTS, seeds, ours, strict=True):
            gaps = transformers_gaps(merged.get(seed, llama), prompt, tokens)
            assert max(gaps) <= NEAR_TIE, seeds
    assert seen[0] == seen[-1] != seen[1]
