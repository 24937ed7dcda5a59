"""Prefill chunks follow measured time. The tests supply the clock."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from vllm import EngineArgs
from vllm.sampling_params import RequestOutputKind

from tests.engines import Engine, greedy
from tests.models import HIDDEN, random_prompts, save_model
from vllm_plugin_zero.cpu import pacing
from vllm_plugin_zero.cpu.pacing import Span, StepTimes, prefill_is_timed
from vllm_plugin_zero.engine.messages import get_plan
from vllm_plugin_zero.engine.work import computed_tokens

pytestmark = pytest.mark.cpu
[PROMPT] = random_prompts([600])


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    with Engine(
        save_model(folder, "llama", max_position_embeddings=1024),
        env={"VLLM_ZERO_BURST_MS": "10"},
        max_model_len=1024,
        enable_prefix_caching=False,
    ) as engine:
        yield engine


def prefill_beside(engine, kind, token_seconds):
    """The prompt's chunks, the steps' seconds, and both requests' tokens.

    A step takes 5 ms, plus `token_seconds` for each token, rising with its position.
    """
    scheduler, front = engine.scheduler, engine.llm.llm_engine
    schedule, chunks, times, answers = scheduler.schedule, [], [], {}
    timed = scheduler.pacer.switches.burst_ms > 0

    def spy(*args):
        step, seconds = schedule(*args), 0.005
        for name, tokens in step.num_scheduled_tokens.items():
            start = computed_tokens(step)[name]
            positions = range(start, start + tokens)
            seconds += token_seconds * sum(1 + p / (6 * HIDDEN) for p in positions)
        clock.now += seconds
        for name, tokens in step.num_scheduled_tokens.items():
            if name.startswith("long"):
                assert len(step.num_scheduled_tokens) == 2  # The other one is served too.
                assert seconds < 0.02 or not get_plan(step).rounds or not timed
                chunks.append(tokens)
                times.append(seconds)
        return step

    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    with (
        patch.object(scheduler, "schedule", spy),
        patch.object(scheduler.pacer, "_step_times", StepTimes(HIDDEN)),
        patch.object(pacing, "time", clock),
    ):
        short = greedy(200, output_kind=kind)
        front.add_request("short", {"prompt_token_ids": [5, 6, 7]}, short)
        for _ in range(3):
            front.step()
        front.add_request("long", {"prompt_token_ids": PROMPT}, greedy(1))
        while front.has_unfinished_requests():
            answers |= {o.request_id: list(o.outputs[0].token_ids) for o in front.step()}
    engine.assert_idle()
    assert sum(chunks) == len(PROMPT)
    return chunks, times, answers


@pytest.mark.parametrize("token_seconds", [0.001, 0.003])
def test_steps_fill_the_time_that_a_stream_may_wait(engine, token_seconds):
    whole, _, expected = prefill_beside(
        engine, RequestOutputKind.FINAL_ONLY, token_seconds
    )
    chunks, times, answers = prefill_beside(
        engine, RequestOutputKind.CUMULATIVE, token_seconds
    )
    assert whole == [len(PROMPT)]  # Nobody reads an offline batch before its end.
    assert answers == expected
    assert max(times) < 0.2
    assert min(times[2:-1]) > 0.15
    assert chunks[2] > chunks[-2]


def test_a_slow_model_still_makes_headway(engine):
    chunks, *_ = prefill_beside(engine, RequestOutputKind.CUMULATIVE, 1.0)
    assert set(chunks[:-1]) == {16}


def test_no_clock_decides_without_a_time_budget(engine):
    """Which is how the scheduler runs under an external launcher."""
    scheduler = engine.scheduler
    with patch.object(
        scheduler.pacer, "switches", replace(scheduler.pacer.switches, burst_ms=0)
    ):
        chunks, *_ = prefill_beside(engine, RequestOutputKind.CUMULATIVE, 1.0)
    assert chunks == [len(PROMPT)]


def test_the_users_own_limits_stand(llama):
    def configure(**options):
        return EngineArgs(llama, **options).create_engine_config()

    default = configure()
    assert prefill_is_timed(default)
    for choice in (
        {"max_num_batched_tokens": default.scheduler_config.max_num_batched_tokens},
        {"max_num_scheduled_tokens": 512},
        {"long_prefill_token_threshold": 64},
        {"enable_chunked_prefill": False},
    ):
        assert not prefill_is_timed(configure(**choice))


def test_a_prediction_inverts_its_measurement():
    times, spans = StepTimes(HIDDEN), [Span(900, 1), Span(300, 40)]
    assert times.tokens_within(1.0, spans) == 0
    times.observe(times.work(spans), 0.1)
    assert times.tokens_within(0.1001, [Span(900, 1), Span(300, 500)]) == 41
    assert times.tokens_within(1.0, spans) == 41
