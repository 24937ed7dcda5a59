"""Errors surface with their cause, and nothing stale is ever replayed."""

import threading
from unittest.mock import patch

import pytest

from tests import models
from tests.engines import Answer, Engine, greedy
from vllm_plugin_zero.executor.queries import QueryUpdate

PROMPTS = models.random_prompts([4, 9])


class Fault(Exception):
    pass


def fail(*args):
    raise Fault("the cause")


@pytest.mark.timeout(120)
@pytest.mark.parametrize("no_thread", "01")
@pytest.mark.parametrize("place", ["replay", "unpacking"])
def test_an_error_fails_the_engine_with_its_cause(llama, place, no_thread):
    with Engine(llama, env={"VLLM_ZERO_NO_THREAD": no_thread}) as engine:
        engine.generate(PROMPTS, greedy(20))
        executor = engine.runner.executor
        if place == "replay":
            known = executor.recordings.by_shape
            failing = {shape: r._replace(replay=fail) for shape, r in known.items()}
            fault = patch.dict(known, failing)
        else:
            fault = patch.object(QueryUpdate, "unpack", fail)
        with fault, pytest.raises(Fault, match="the cause"):
            engine.generate(PROMPTS, greedy(20))


def test_shutdown_ends_the_helper_thread(llama):
    before = set(threading.enumerate())
    with Engine(llama) as engine:
        engine.generate(PROMPTS, greedy(20))
        [helper] = [t for t in set(threading.enumerate()) - before if "helper" in t.name]
    assert not helper.is_alive()


@pytest.mark.parametrize("steps", range(1, 5))
def test_an_id_that_is_aborted_and_reused_gets_its_own_answer(zero, stock, steps):
    front, outputs = zero.llm.llm_engine, []
    first, second = ({"prompt_token_ids": prompt} for prompt in PROMPTS)
    front.add_request("same", first, greedy(100))
    for _ in range(steps):
        front.step()
    front.abort_request(["same"])
    front.add_request("same", second, greedy(30))
    while front.has_unfinished_requests():
        outputs += front.step()
    assert [Answer.of(outputs[-1].outputs[0])] == stock.generate(PROMPTS[1:], greedy(30))
    zero.assert_idle()
