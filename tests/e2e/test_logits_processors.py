"""An engine with a custom logits processor bursts the requests that it declines."""

import numpy as np
import pytest
import torch
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import Engine, greedy
from tests.models import random_prompts
from tests.structures import structured

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
PROMPTS = random_prompts([4, 9, 6])
FORCED = 77


class Forcing(LogitsProcessor):
    """Takes on every request that does not opt out, made-up ones included."""

    def __init__(self, config, states):
        self.taken = np.zeros(states.max_num_reqs, bool)

    def add_request(self, row, params):
        self.taken[row] = not (params.extra_args or {}).get("free")
        return bool(self.taken[row])

    def apply(self, logits, context):
        taken = torch.from_numpy(self.taken).to(logits.device)
        logits[:, FORCED] += 1000 * taken[context.expanded_idx_mapping]
        return logits


def free(tokens, **options):
    return greedy(tokens, extra_args={"free": 1}, **options)


@pytest.fixture(scope="module", params=["default pacing", "ngram"])
def engine(request, llama):
    options = {"logits_processors": [Forcing], "env": {"VLLM_ZERO_BURST_MS": ""}}
    if request.param == "ngram":
        drafts = {"method": "ngram", "num_speculative_tokens": 2}
        options |= {"speculative_config": drafts, "env": {}}
    start = cuda_engine if CUDA else Engine
    with start(llama, **(UNCOMPILED if CUDA else {}) | options) as engine:
        engine.generate(PROMPTS[:1], free(8))
        yield engine


def test_declined_requests_burst(engine):
    params = [free(20), free(12, logprobs=1), free(12, **structured("regex"))]
    with engine.stock_steps():
        expected = engine.generate(PROMPTS, params)
    assert engine.generate(PROMPTS, params) == expected
    assert engine.stats["burst_tokens"] > 20
    assert FORCED not in expected[0].tokens[:3]
    engine.assert_idle()


def test_a_taken_request_never_bursts(engine):
    """It has the row that a declined request had, and its second step is planned before
    the worker has answered."""
    engine.generate(PROMPTS[:1], free(4))
    [answer] = engine.generate(PROMPTS[:1], greedy(12))
    assert answer.tokens == [FORCED] * 12
    assert engine.stats["bursts"] == 0
    assert [*engine.stats["fallbacks"]] == ["custom logits processor"]


def test_both_kinds_in_one_batch(engine):
    params = [free(40), greedy(10), free(40)]
    with engine.stock_steps():
        expected = engine.generate(PROMPTS, params)
    assert engine.generate(PROMPTS, params) == expected
    assert expected[1].tokens == [FORCED] * 10 and engine.stats["burst_tokens"] > 20
    engine.assert_idle()


def test_the_processor_is_asked_again_after_a_preemption(engine):
    front, answers = engine.llm.llm_engine, {}
    for name, params in (("free", free(100)), ("taken", greedy(12))):
        front.add_request(name, {"prompt_token_ids": PROMPTS[0]}, params)
    for _ in range(3):
        front.step()
    with engine.counting():
        engine.llm.reset_prefix_cache(reset_running_requests=True)
        while front.has_unfinished_requests():
            answers |= {out.request_id: out.outputs[0].token_ids for out in front.step()}
    assert list(answers["taken"]) == [FORCED] * 12
    assert answers["free"].count(FORCED) < 20 and engine.stats["burst_tokens"] > 0
