"""Rounds run ahead of a stock step, for the requests that can burst."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
from vllm.platforms import current_platform

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.e2e import traffic
from tests.e2e.options import assert_same_output
from tests.engines import Engine, greedy
from tests.models import random_prompts
from tests.structures import structured
from vllm_plugin_zero.engine.messages import get_plan

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, **UNCOMPILED) if CUDA else Engine
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
PROMPTS = random_prompts([3, 5, 2, 4, 6, 3, 2, 4])
FEW = {"allowed_token_ids": [7, 8, 9]}  # So that some drafts are right.


@pytest.fixture(scope="module", params=[None, NGRAM], ids=["plain", "ngram"])
def engine(request, llama):
    """Its largest recording holds 4 of its 8 requests."""
    options = {"max_num_seqs": 8, "max_num_batched_tokens": 48}
    options |= {"scheduling_policy": "priority", "disable_log_stats": False}
    tokens = 12 if request.param else 4
    with (
        patch("vllm_plugin_zero.engine.batch_sizes._MAX_TOKENS", tokens),
        start(llama, speculative_config=request.param, **options) as engine,
        engine.bursts_of(4, engine.scheduler.num_spec_tokens),
    ):
        yield engine


@contextmanager
def planned(engine):
    """Yields each step with its plan, as they are made."""
    steps, schedule = [], engine.scheduler.schedule

    def noting(*args):
        step = schedule(*args)
        steps.append((step, get_plan(step)))
        return step

    engine.drain()
    with patch.object(engine.scheduler, "schedule", noting):
        yield steps


def assert_like_stock_steps(engine, prompts, params):
    with engine.stock_steps():
        expected = engine.outputs(prompts, params)
    with planned(engine) as steps:
        outputs = engine.outputs(prompts, params)
    for ours, theirs, context in zip(outputs, expected, params, strict=True):
        if CUDA:  # In 16 bits, equal logprobs are listed in any order.
            [a], [b] = ours.outputs, theirs.outputs
            assert a.token_ids == b.token_ids
            assert a.cumulative_logprob == pytest.approx(b.cumulative_logprob, abs=0.02)
        else:
            assert_same_output(ours, theirs, context)
    engine.assert_idle()
    return steps


def test_seven_requests_burst_beside_one_that_needs_stock_steps(engine):
    """In two parts, of which only one returns logprobs."""
    params = [greedy(10, logprobs=21), greedy(9, logprobs=2, **FEW)]
    params += [greedy(9, **FEW)] * 6
    steps = assert_like_stock_steps(engine, PROMPTS, params)
    assert len(steps[1][1].leaders) == 7
    assert engine.stats["fallbacks"].keys() == {"more than 20 logprobs"}
    assert engine.stats["burst_tokens"] >= 7 * 5


def test_a_batch_beyond_the_largest_recording_bursts_in_parts(engine):
    assert_like_stock_steps(engine, PROMPTS, [greedy(16, logprobs=1)] * 8)
    assert engine.stats["fallbacks"].keys() == {"batch too large"}
    assert engine.stats["burst_tokens"] >= 8 * 10


def test_the_others_burst_while_a_long_prompt_prefills(engine):
    prompts = [PROMPTS[0], *random_prompts([110], seed=2)]
    steps = assert_like_stock_steps(engine, prompts, [greedy(30), greedy(5)])
    assert [len(plan.leaders) for _, plan in steps[:3]] == [0, 1, 1]


def test_a_grammar_sits_out_and_holds_no_prefill_back(engine):
    requests = traffic.staggered(PROMPTS[:4], 12, gap=3)
    requests[0]["params"] = greedy(60, **structured("json"))
    with planned(engine) as steps:
        answers = traffic.play(engine, requests)
    with engine.stock_steps():
        params = [request["params"] for request in requests]
        assert [answers[i] for i in range(4)] == engine.generate(PROMPTS[:4], params)
    joined = [
        {name[0] for name in plan.leaders}
        for step, plan in steps
        if step.scheduled_new_reqs and any(n[0] == "0" for n in step.num_scheduled_tokens)
    ]
    assert any(joined)
    assert not any("0" in leaders for leaders in joined)


def test_priorities_hold(engine):
    front, prompt = engine.llm.llm_engine, {"prompt_token_ids": [5, 6, 7]}
    with planned(engine) as steps:
        for index in range(7):
            front.add_request(f"running-{index}", prompt, greedy(12))
        front.step()
        for priority in (3, 1, 2):
            front.add_request(str(priority), prompt, greedy(2), priority=priority)
        engine.drain()
    admitted = [new.req_id[0] for step, _ in steps for new in step.scheduled_new_reqs]
    assert admitted == [*"rrrrrrr123"]
    assert any(plan.leaders for _, plan in steps)


def test_vllms_counters_see_each_token_and_each_verification(engine):
    def counters():
        values = {m.name: getattr(m, "value", 0) for m in engine.llm.get_metrics()}
        names = (
            "generation_tokens",
            "spec_decode_num_accepted_tokens",
            "spec_decode_num_drafts",
        )
        return [values.get(f"vllm:{name}", 0) for name in names]

    engine.drain()
    before = counters()
    engine.generate(PROMPTS[:3], [greedy(30, logprobs=21)] + [greedy(30, **FEW)] * 2)
    tokens, accepted, passes = (b - a for a, b in zip(before, counters(), strict=True))
    assert engine.stats["burst_tokens"] > 30
    assert tokens == 90
    if drafts := engine.scheduler.num_spec_tokens:
        # A request's last passes may run beyond its end.
        assert 0 <= 3 + accepted + passes - tokens <= 3 * (2 * drafts + 1)
