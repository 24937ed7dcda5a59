"""Whatever finishes with the switch off finishes with it on, on the smallest KV pools."""

from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.e2e import traffic
from tests.engines import Engine, greedy
from tests.models import random_prompts, save_model

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
WINDOWED = {"max_model_len": 256, "max_num_batched_tokens": 64}
# The sliding window, the fewest blocks that vLLM accepts, and the engine's options.
POOLS = {
    "full": (None, 9, {"async_scheduling": True}),
    "window-ngram": (
        20,
        8,
        WINDOWED | {"async_scheduling": False, "speculative_config": NGRAM},
    ),
    "window-async": (20, 12, WINDOWED | {"async_scheduling": True}),
}


@pytest.fixture(scope="module", params=POOLS)
def pair(request, tmp_path_factory):
    window, blocks, options = POOLS[request.param]
    model = save_model(tmp_path_factory.mktemp("model"), "mistral", sliding_window=window)

    def start(blocks):
        return Engine(
            model,
            env={"VLLM_ZERO_MAX_ROUNDS": "64"},
            max_num_seqs=4,
            num_gpu_blocks_override=blocks,
            **options,
        )

    with pytest.raises(ValueError, match="KV cache"):
        start(blocks - 1)
    longest = options.get("max_model_len", 128)
    with start(blocks) as zero, Engine(model, on=False, max_model_len=longest) as stock:
        yield zero, stock


def test_a_request_alone_is_never_preempted(pair):
    (zero, stock), [prompt] = pair, random_prompts([100])
    scheduler = zero.scheduler
    requests = traffic.staggered([prompt], 150, gap=0)
    preempt = patch.object(
        scheduler, "_preempt_request", wraps=scheduler._preempt_request
    )
    with zero.bursts_of(64), preempt as spy, zero.counting():
        answers = traffic.play(zero, requests)
    assert [answers[0]] == stock.generate([prompt], greedy(150))
    assert zero.stats["rounds"] > 2 * zero.stats["bursts"] > 0
    spy.assert_not_called()


@pytest.mark.slow
@settings(max_examples=20)
@given(scenario=traffic.scenarios([0]), rounds=st.sampled_from([3, 16, 64]))
def test_random_traffic_finishes(pair, scenario, rounds):
    (zero, stock), requests = pair, scenario["requests"]
    expected = stock.generate(
        [r["prompt"] for r in requests], [r["params"] for r in requests]
    )
    traffic.check(zero, scenario, expected, rounds)
