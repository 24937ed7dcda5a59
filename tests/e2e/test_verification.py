"""Sampled output has the target's distribution, whatever the draft."""

from collections import Counter
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers

from tests import models
from tests.engines import Engine, greedy, needs_draft_temperature
from tests.heads import SET_UPS
from vllm_plugin_zero.stages.core import sample

PROMPT, TEMPERATURE, TOP_K, SEEDS = [11, 23, 42], 0.8, 3, 4000
# Prefill samples the first token, a draft stands for each of the next two.
LENGTH = 3
BATCH = 50


@pytest.fixture(scope="module")
def expected(llama):
    return chances(llama)


def chances(folder):
    """The probability of each possible output, from transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    outputs = {(): 1.0}
    for _ in range(LENGTH):
        with torch.no_grad():
            logits = model(
                torch.tensor([[*PROMPT, *tokens] for tokens in outputs])
            ).logits
        best = (logits[:, -1] / TEMPERATURE).topk(TOP_K)
        outputs = {
            (*tokens, token): chance * share
            for (tokens, chance), ids, shares in zip(
                outputs.items(), best.indices, best.values.softmax(-1), strict=True
            )
            for token, share in zip(ids.tolist(), shares.tolist(), strict=True)
        }
    return outputs


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("draft"), "llama", noise=0.015)


def p_value(llama, draft, expected, drafts, **more):
    config = {"model": draft, "num_speculative_tokens": 2, "draft_sample_method": drafts}
    params = [
        greedy(LENGTH, temperature=TEMPERATURE, top_k=TOP_K, seed=seed)
        for seed in range(SEEDS)
    ]
    config |= {"method": "draft_model"} | more
    room = {"max_num_seqs": BATCH, "kv_cache_memory_bytes": 1 << 26}
    with Engine(llama, speculative_config=config, **room) as zero:
        seen = Counter()
        # A waiting request would turn most steps into stock steps.
        for first in range(0, SEEDS, BATCH):
            answers = zero.generate([PROMPT] * BATCH, params[first : first + BATCH])
            assert zero.stats["burst_tokens"] == BATCH * (LENGTH - 1)
            seen.update(tuple(answer.tokens) for answer in answers)
    # Outputs that cannot happen show up as a shortfall of the others.
    statistic = sum(
        (seen[tokens] - SEEDS * chance) ** 2 / (SEEDS * chance)
        for tokens, chance in expected.items()
    )
    half = torch.tensor([(len(expected) - 1) / 2, statistic / 2], dtype=torch.float64)
    return torch.special.gammaincc(*half).item(), set(seen) - set(expected)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["greedy", "probabilistic"])
def test_the_distribution_is_the_targets(llama, draft, expected, method):
    p, impossible = p_value(llama, draft, expected, method)
    assert p > 0.001
    assert not impossible


@pytest.mark.slow
@pytest.mark.parametrize("drafts", ["greedy", "probabilistic"])
def test_so_it_is_with_block_verification(llama, draft, expected, drafts):
    p, impossible = p_value(
        llama, draft, expected, drafts, rejection_sample_method="block"
    )
    assert p > 0.001
    assert not impossible


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Qwen3.5+mtp", "Qwen3.5+3-module-mtp", "Gemma4+mtp", "dflash", "dspark"]
)
def test_so_it_is_with_heads_and_block_drafters(tmp_path, name):
    target, config = SET_UPS[name](tmp_path)
    config["num_speculative_tokens"] = 3
    p, impossible = p_value(target, None, chances(target), "probabilistic", **config)
    assert p > 0.001
    assert not impossible


@needs_draft_temperature
def test_so_it_is_with_a_draft_temperature(llama, draft, expected):
    """A stock step makes the first drafts, and a round verifies them."""
    scale = {"draft_temperature_scale": 0.3}
    p, impossible = p_value(llama, draft, expected, "probabilistic", **scale)
    assert p > 0.001
    assert not impossible


@pytest.mark.slow
def test_a_wrong_verifier_is_caught(llama, draft, expected):
    verify = sample.rejection_sample

    def assumes_a_flat_draft(logits, draft_logits, *args, **kwargs):
        flat = SimpleNamespace(
            values=logits.new_zeros(BATCH, 2, models.VOCAB), row_mapping=None
        )
        return verify(logits, flat, *args, **kwargs)

    with patch.object(sample, "rejection_sample", assumes_a_flat_draft):
        p, _ = p_value(llama, draft, expected, "greedy")
    assert p < 1e-6
