from dataclasses import replace
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.e2e import traffic
from tests.engines import Engine, greedy
from tests.models import random_prompts
from vllm_plugin_zero.engine.messages import get_plan


@pytest.fixture(scope="module", params=["async", "sync"])
def cramped(request, llama):
    """Room for little more than one whole request, and prompts in chunks."""
    with Engine(
        llama,
        async_scheduling=request.param == "async",
        num_gpu_blocks_override=12,
        max_num_batched_tokens=24,
        max_num_seqs=4,
    ) as engine:
        yield engine


def planned_rounds(engine, prompts, params):
    """For each burst: its rounds, and whether a request was waiting."""
    plans, schedule = [], engine.scheduler.schedule

    def spy(*args):
        step = schedule(*args)
        if (plan := get_plan(step)).rounds:
            plans.append((plan.rounds, bool(engine.scheduler.waiting)))
        return step

    with patch.object(engine.scheduler, "schedule", spy):
        engine.generate(prompts, params)
    return plans


@pytest.mark.parametrize("rounds", [1, 2, 3, 8, 16])
def test_forced_preemption(cramped, stock, rounds):
    prompts = random_prompts([20, 30, 9, 17], seed=rounds)
    params = [greedy(70, temperature=i % 2, seed=i) for i in range(4)]
    scheduler = cramped.scheduler
    with (
        cramped.bursts_of(rounds),
        patch.object(
            scheduler, "_preempt_request", wraps=scheduler._preempt_request
        ) as spy,
    ):
        assert cramped.generate(prompts, params) == stock.generate(prompts, params)
    assert spy.call_count > 0
    assert cramped.stats["burst_tokens"] > 200
    cramped.assert_idle()


def test_blocks_written_by_bursts_serve_as_prefix_cache(zero, llama):
    [prompt] = random_prompts([10], seed=11)
    [first] = zero.generate([prompt], greedy(80))
    [output] = zero.outputs([prompt + first.tokens[:60]], greedy(20))
    assert output.num_cached_tokens == 64
    assert list(output.outputs[0].token_ids) == first.tokens[60:]


@pytest.mark.slow
@settings(max_examples=60)
@given(scenario=traffic.scenarios([0, 0.8]), rounds=st.sampled_from([1, 2, 3, 8, 16]))
def test_random_traffic_loses_no_token_and_no_block(cramped, stock, scenario, rounds):
    requests = scenario["requests"]
    expected = stock.generate(
        [r["prompt"] for r in requests], [r["params"] for r in requests]
    )
    traffic.check(cramped, scenario, expected, rounds)


@pytest.mark.cpu
def test_a_burst_ends_with_its_last_request(zero, stock):
    [(tokens, _, _)] = stock.generate([[5, 6]], greedy(6))
    assert tokens[5] not in tokens[:5]
    with zero.bursts_of(16), zero.counting():
        zero.generate([[5, 6]], greedy(100, stop_token_ids=tokens[5:]))
        zero.drain()
    assert zero.stats["burst_tokens"] == 5
    assert zero.stats["rounds"] == 5


def test_a_burst_is_no_longer_than_the_longest_request_needs(zero):
    with zero.bursts_of(16):
        plans = planned_rounds(zero, [[5], [6]], [greedy(4), greedy(22)])
    assert [rounds for rounds, _ in plans] == [16, 5]


@pytest.mark.cpu
@pytest.mark.parametrize(("round_ms", "rounds"), [(25, 1), (3, 3), (0.1, 16)])
def test_a_burst_fits_the_time_budget(zero, round_ms, rounds):
    scheduler = zero.scheduler
    with (
        zero.bursts_of(16),
        patch.object(
            scheduler.pacer, "switches", replace(scheduler.pacer.switches, burst_ms=10)
        ),
        patch.object(
            scheduler.pacer.round_times, "estimate", lambda *shape: round_ms / 1e3
        ),
    ):
        assert planned_rounds(zero, [[5]], greedy(49))[0][0] == rounds


@pytest.mark.cpu
def test_a_prefill_holds_back_no_finished_tokens(cramped):
    scheduler, schedule, held = cramped.scheduler, cramped.scheduler.schedule, []

    def spy(*args):
        in_flight = len(cramped.core.batch_queue or ())
        step = schedule(*args)
        if step.num_scheduled_tokens and not get_plan(step).replaces_step:
            held.append(in_flight)
        return step

    cramped.drain()
    with (
        patch.object(
            scheduler.pacer, "switches", replace(scheduler.pacer.switches, burst_ms=10)
        ),
        patch.object(scheduler, "schedule", spy),
    ):
        # The last two are admitted, in chunks, while the first one bursts.
        prompts = random_prompts([3, 3, 3, 3, 30, 30])
        cramped.generate(prompts, [greedy(n) for n in (70, 5, 5, 5, 5, 5)])
    assert len(held) >= 3
    assert not any(held)
    cramped.assert_idle()


def test_a_request_that_vllm_left_waiting_shortens_no_burst(cramped):
    with cramped.bursts_of(8):
        # The fifth request has no seat.
        plans = planned_rounds(cramped, [[5 + i] for i in range(5)], greedy(17))
        assert plans[:2] == [(8, True), (8, True)]

        # A paused queue has a seat and blocks for its head.
        front = cramped.llm.llm_engine
        front.add_request("running", {"prompt_token_ids": [5]}, greedy(60))
        front.step()
        front.add_request("waiting", {"prompt_token_ids": [6]}, greedy(2))
        paused = type(cramped.scheduler.pause_state)
        cramped.scheduler.set_pause_state(paused.PAUSED_NEW)
        with cramped.counting():
            for _ in range(3):
                front.step()
        cramped.scheduler.set_pause_state(paused.UNPAUSED)
    assert (cramped.stats["rounds"], cramped.stats["bursts"]) == (24, 3)
    while front.has_unfinished_requests():
        front.step()
    cramped.assert_idle()
