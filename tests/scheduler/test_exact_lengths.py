"""A stock step's attention must not take the host's upper bounds for lengths."""

from functools import partial
from unittest.mock import patch

import pytest
from vllm.distributed import destroy_model_parallel
from vllm.platforms import current_platform

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import MAX_MODEL_LEN, Engine, greedy
from tests.families.shapes import FAMILIES
from tests.models import random_prompts
from tests.structures import structured

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, **UNCOMPILED) if CUDA else Engine
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
[CACHED] = random_prompts([17], seed=3)  # Asked again, it has one token to prefill.


@pytest.fixture(scope="module")
def engine(llama, tmp_path_factory):
    """On a GPU, MLA reads the keys of a prefill by the host's lengths."""
    model, options = llama, {}
    if CUDA:
        destroy_model_parallel()  # The groups of a dense engine have none for experts.
        model = FAMILIES["DeepSeek-V3"](tmp_path_factory.mktemp("mla"))
        options = {"attention_backend": "TRITON_MLA", "num_gpu_blocks_override": 14}
    with start(model, speculative_config=NGRAM, **options) as engine:
        yield engine


def answer_beside(engine, newcomer, prompt, params, steps=(3,)):
    """The answer to a request that `newcomer` joins in these steps."""
    front, count = engine.llm.llm_engine, 0
    engine.generate(random_prompts([60] * 3, seed=9), greedy(2))  # Fills the free blocks.
    engine.generate([CACHED], greedy(1))
    with engine.counting():
        front.add_request("first", {"prompt_token_ids": prompt}, params)
        while front.has_unfinished_requests():
            if (count := count + 1) in steps:
                front.add_request(
                    f"new{count}", {"prompt_token_ids": newcomer}, greedy(1)
                )
            for output in front.step():
                if output.request_id == "first":
                    [answer] = output.outputs
    engine.assert_idle()
    engine.llm.reset_prefix_cache()
    return answer


@pytest.mark.parametrize(
    ("drafts", "newcomer", "length", "steps"),
    [
        (2, CACHED, 9, [3]),  # vLLM pads the newcomer to five tokens.
        (2, [77], 9, [3]),
        (0, [1, 2, 3, 4, 5], 9, [3]),  # A prompt as wide as a verification sorts first.
        (4, CACHED, MAX_MODEL_LEN - 22, range(3, 20)),  # The limit narrows the row.
    ],
    ids=["prefix hit", "one token", "no drafts", "near the limit"],
)
def test_a_narrow_row_behind_a_newcomer(engine, drafts, newcomer, length, steps):
    [prompt] = random_prompts([length])
    play = partial(answer_beside, engine, newcomer, prompt, greedy(22, logprobs=5))
    with engine.stock_steps():
        expected = play(steps=())
    before = engine.lengths.decodes_as_prefill
    with engine.bursts_of(4, drafts):
        ours = play(steps=steps)
    assert engine.stats["burst_tokens"] > 0
    assert engine.lengths.decodes_as_prefill > before
    rounding = 0.15 if CUDA else 1e-3  # MLA's two paths round differently.
    for at, token in enumerate(ours.token_ids):
        scores, best = expected.logprobs[at], expected.token_ids[at]
        error = ours.logprobs[at][token].logprob - scores[token].logprob
        assert abs(error) < rounding
        if token != best:
            assert scores[best].logprob - scores[token].logprob < rounding
            break


@pytest.mark.cpu
def test_after_a_burst_that_slow_masks_ended_early(llama):
    """Without speculation, vLLM takes every bound for a length. `counting` checks it."""
    params = greedy(30, logprobs=0, **structured("json"))
    with (
        Engine(llama, env={"VLLM_ZERO_STOCK_DRAFTS": "1"}) as zero,
        zero.bursts_of(8),
        patch.object(zero.runner.executor, "guided_seconds", 0),
    ):
        answer_beside(zero, [4, 5], [5, 6, 7], params, steps=range(3, 12, 2))
    assert zero.stats["rounds"] == zero.stats["bursts"] > 0
