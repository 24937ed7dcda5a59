"""A burst goes ahead of each prefill that the host is slow to launch."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from queue import Queue
from threading import Timer
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreRequestType

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.e2e import traffic
from tests.engines import Engine, greedy
from tests.models import random_prompts, transformers_gaps
from tests.structures import structured
from vllm_plugin_zero.engine.core_loop import _request_arrives
from vllm_plugin_zero.engine.messages import get_plan
from vllm_plugin_zero.engine.overlap import Overlap, Queued
from vllm_plugin_zero.executor.device import Timing
from vllm_plugin_zero.executor.timeline import BurstTiming, Timeline

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, **UNCOMPILED) if CUDA else Engine
NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1}
ROUND = 1e-3


@pytest.fixture(scope="module", params=[None, NGRAM], ids=["plain", "ngram"])
def engine(request, llama):
    """With a GPU's scheduling on either device, and a cache that forces preemption."""
    options = {"num_gpu_blocks_override": 14, "max_num_batched_tokens": 48}
    options |= {"max_num_seqs": 4, "dtype": "float32", "scheduling_policy": "priority"}
    with (
        patch.object(type(current_platform), "steps_block_host", False, create=True),
        start(llama, speculative_config=request.param, **options) as engine,
    ):
        engine.generate([[5, 6]], greedy(12))
        yield engine


@contextmanager
def paced(engine, prefill_rounds):
    """The host takes this many rounds for a prefill. Yields each step as it is made."""
    scheduler, steps = engine.scheduler, []
    overlap, schedule = scheduler.overlap, scheduler.schedule

    def noting(*args):
        step = schedule(*args)
        steps.append((step, overlap.queue[-1], len(overlap.queue)))
        return step

    engine.drain()
    overlap.prefill_times._times, overlap.burst_times._times = {}, {}
    overlap.prefill_times.observe(1, prefill_rounds * ROUND)
    with (
        patch.object(scheduler, "switches", replace(scheduler.switches, burst_ms=10)),
        patch.object(scheduler.round_times, "estimate", lambda *shape: ROUND),
        patch.object(overlap, "observe", lambda *args: None),
        patch.object(scheduler, "schedule", noting),
        engine.counting(),
    ):
        yield steps


@contextmanager
def listening(engine):
    """A request always seems to arrive in time, so the engine stops with a full queue."""
    core, inputs = engine.llm.llm_engine.engine_core.engine_core, Queue()
    inputs.put((EngineCoreRequestType.ADD, None))
    with (
        patch.object(core, "input_queue", inputs, create=True),
        patch.object(engine.scheduler.overlap, "oldest_seconds_left", lambda: ROUND),
        patch.object(engine.scheduler.overlap, "_prefill_share", 0.0),
    ):
        yield


def staggered(count):
    prompts = random_prompts([9, 30, 17, 60, 4, 22, 13, 35][:count])
    return traffic.staggered(prompts, 40, gap=2)


def in_stock_steps(engine, requests):
    with engine.stock_steps():
        return engine.generate(
            *([r[key] for r in requests] for key in ("prompt", "params"))
        )


def test_tokens_stay_the_same_and_nobody_waits_for_two_bursts(engine):
    requests = staggered(8)
    expected = in_stock_steps(engine, requests)
    with paced(engine, 6) as steps:
        answers = traffic.play(engine, requests, preempt_all_at={14})
    traffic.assert_nothing_lost(requests, answers, expected)
    held = [queued.held for _, queued, _ in steps]
    assert sum(held) >= 5
    assert not any(a and b for a, b in pairwise(held))
    assert max(get_plan(step).rounds for step, _, _ in steps) <= 10  # The budget.
    assert max(depth for _, _, depth in steps) == 3
    engine.assert_idle()


@pytest.mark.parametrize("prefill_rounds", [0.5, 20])
def test_a_newcomer_does_not_wait_for_the_oldest_burst(engine, prefill_rounds):
    requests = staggered(4)
    requests[3]["params"] = greedy(40, **structured("regex"))
    expected = in_stock_steps(engine, requests)
    for index, request in enumerate(requests):
        request["arrives"] = (0, 6, 13, 22)[index]
    scheduler, ahead = engine.scheduler, []
    with paced(engine, prefill_rounds), listening(engine):
        schedule = scheduler.schedule

        def noting(*args):
            if scheduler.waiting:
                ahead.append([bool(q.burst_seconds) for q in scheduler.overlap.queue])
            return schedule(*args)

        with patch.object(scheduler, "schedule", noting):
            answers = traffic.play(engine, requests, preempt_all_at={30})
    traffic.assert_nothing_lost(requests, answers, expected)
    assert [True, True] in ahead
    engine.assert_idle()


def test_only_a_new_request_ends_the_wait_for_a_burst():
    inputs = Queue()
    assert not _request_arrives(inputs, 0.002)
    Timer(0.02, inputs.put, [(EngineCoreRequestType.ADD, None)]).start()
    assert _request_arrives(inputs, 60)
    inputs.get_nowait()  # It is left for vLLM's loop.
    inputs.put((EngineCoreRequestType.ABORT, None))
    assert not _request_arrives(inputs, 60)


def test_a_guessed_round_time_never_delays_an_output():
    for measured in (False, True):
        overlap = Overlap(2)
        overlap.launched(Queued(60.0, measured), prefill_was_due=False, decoding=True)
        assert (overlap.oldest_seconds_left() > 0) == measured


def test_a_device_bound_engine_holds_nothing_back(engine):
    overlap = engine.scheduler.overlap
    with paced(engine, 0.5) as steps, patch.object(overlap, "takes_newcomer", bool):
        traffic.play(engine, staggered(5))
    assert engine.stats["bursts"] > 0
    assert not any(queued.held for _, queued, _ in steps)
    assert max(depth for _, _, depth in steps) == 2


def test_priorities_hold(engine):
    front, prompt = engine.llm.llm_engine, {"prompt_token_ids": [5, 6, 7]}
    with paced(engine, 6) as steps:
        for index in range(3):
            front.add_request(f"running-{index}", prompt, greedy(45))
        front.step()
        for priority in (3, 1, 2):
            front.add_request(str(priority), prompt, greedy(2), priority=priority)
        while front.has_unfinished_requests():
            front.step()
    admitted = [new.req_id[0] for step, _, _ in steps for new in step.scheduled_new_reqs]
    assert admitted == [*"rrr123"]
    assert any(queued.held for _, queued, _ in steps)


@settings(max_examples=4 if CUDA else 25)
@given(scenario=traffic.scenarios([0]), listens=st.booleans())
def test_random_traffic(engine, llama, scenario, listens):
    expected = in_stock_steps(engine, scenario["requests"])
    with paced(engine, 6), listening(engine) if listens else nullcontext():
        answers = traffic.play(engine, **scenario)
    for index, request in enumerate(scenario["requests"]) if CUDA else ():
        # Triton's attention rounds to TF32, so other chunks can flip a near-tie.
        if request["aborted_after"] is None and answers[index] != expected[index]:
            tokens = answers[index].tokens
            pairs = zip(tokens, expected[index].tokens, strict=False)
            assert any(ours != theirs for ours, theirs in pairs)
            assert max(transformers_gaps(llama, request["prompt"], tokens)) < 0.02
            expected[index] = answers[index]
    traffic.assert_nothing_lost(scenario["requests"], answers, expected)
    engine.assert_idle()


def test_a_crowd_is_not_held_back_for_one_request(engine):
    front, prompt = engine.llm.llm_engine, {"prompt_token_ids": [5, 6, 7]}
    with paced(engine, 6) as steps:
        front.add_request("running", prompt, greedy(30))
        front.step()
        for name in "abc":
            front.add_request(name, prompt, greedy(5))
        while front.has_unfinished_requests():
            front.step()
    assert engine.stats["bursts"] > 0
    assert not any(queued.held for _, queued, _ in steps)


def test_a_larger_batch_covers_more_of_a_prefills_launch():
    overlap = Overlap(2)
    overlap.prefill_times.observe(9, 10 * ROUND)
    overlap.launched(Queued(prefill_tokens=9), prefill_was_due=True, decoding=True)
    few, some, many = (overlap.seconds_to_hide(size, 9) for size in (2, 8, 64))
    assert 0 < few < some < 10 * ROUND < many


def test_waiting_for_the_device_is_not_taken_for_the_hosts_work():
    overlap = Overlap(2)
    overlap.observe(Queued(follows=(9, 9)), 8, BurstTiming(host=30 * ROUND), ROUND)
    assert not overlap.prefill_times
    # A newcomer's long prefill outlasted its own launch.
    early = Queued(follows=(9,), head_start=20 * ROUND)
    overlap.observe(early, 8, BurstTiming(host=-20 * ROUND), ROUND)
    assert overlap.prefill_times
    assert overlap.prefill_times.mean(9) == 0


def test_only_a_large_quiet_batch_gets_spare_time():
    overlap = Overlap(2)
    overlap.burst_times.observe(1, 10 * ROUND)
    assert overlap.seconds_to_hide(2, 0) < 12 * ROUND
    assert overlap.seconds_to_hide(256, 0) > 20 * ROUND
    assert overlap.seconds_to_hide(256, held_tokens=9) < 12 * ROUND


def test_a_request_that_vllm_cannot_admit_holds_nothing_up():
    overlap = Overlap(2)
    overlap.prefill_times.observe(1, 6 * ROUND)
    assert overlap.holds_back(9, 8, ROUND)
    overlap.launched(Queued(burst_seconds=ROUND), prefill_was_due=True, decoding=True)
    assert not overlap.holds_back(9, 8, ROUND)


@pytest.mark.parametrize(
    ("launched", "gap", "waited", "host"),
    [
        (4, 0, 0, 4),  # It was queued 6 s before the first burst ended.
        (13, 3, 3, 13),  # The device ran dry.
        (9, 5, 0, 4),  # A prefill took the device 5 s, which also cover the host.
    ],
)
def test_how_long_the_burst_before_had_to_last(launched, gap, waited, host):
    timeline = Timeline()
    with patch("time.perf_counter", lambda: now):
        now = 10
        timeline.place(0, Timing(busy=10, gap=0))
        now = 10 + gap + 10
        assert timeline.place(launched, Timing(10, gap)) == (10, waited, host, now)


def test_a_late_launch_shows_though_every_end_is_noticed_late():
    timeline = Timeline()
    for launched in (0, 9, 18):
        with patch("time.perf_counter", return_value=launched + 1 + 5):
            timing = timeline.place(launched, Timing(busy=1, gap=8, begun_by=launched))
    assert timing == (1, 8, 9, 19)
