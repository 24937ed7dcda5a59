"""What the scheduler counts must add up."""

from unittest.mock import patch

import pytest

from tests.engines import Engine, greedy
from tests.models import random_prompts


@pytest.fixture(scope="module")
def engine(llama):
    with Engine(llama, disable_log_stats=False, max_logprobs=-1) as engine:
        yield engine


def token_counts(engine):
    engine.drain()
    counts = {"tokens": 0, "discarded_tokens": 0}
    for metric in engine.llm.get_metrics():
        if (name := metric.name.removeprefix("vllm:zero_")) in counts:
            counts[name] += metric.value
    return counts.values()


def test_each_token_is_delivered_or_thrown_away(engine):
    """One request keeps stock steps going, and others end in the rounds ahead of one."""
    params = [greedy(12, logprobs=21)] + [greedy(3)] * 14 + [greedy(40)]
    with engine.bursts_of(8):
        before = [*token_counts(engine)]
        answers = engine.generate(random_prompts([4] * 16), params)
        made, thrown = (b - a for a, b in zip(before, token_counts(engine), strict=True))
    assert engine.stats["burst_tokens"] > 0 and thrown >= 14
    assert made == sum(len(answer.tokens) for answer in answers) + thrown


def test_a_request_for_all_logprobs_pads_no_rounds(engine):
    """A step's logprobs are one table, as wide as the widest request's."""
    tables, update = [], engine.scheduler.update_from_output

    def noting(step, output):
        if output.logprobs is not None:
            tables.append(output.logprobs.logprobs.shape)
        return update(step, output)

    params = [greedy(6, logprobs=-1), greedy(40)] + [greedy(40, logprobs=0)] * 6
    prompts = random_prompts([4] * 8)
    with engine.stock_steps():
        expected = engine.generate(prompts, params)
    with (
        engine.bursts_of(8),
        patch.object(engine.scheduler, "update_from_output", noting),
    ):
        assert engine.generate(prompts, params) == expected
    assert max(rows for rows, width in tables if width > 1) == len(prompts)
    assert max(rows for rows, _ in tables) > len(prompts)  # They burst afterwards.


def test_planning_does_not_scan_the_requests_that_wait(engine):
    class Unscanned(dict):
        __iter__ = items = keys = values = None

    waiting = Unscanned({"one that waits": "a reason"})
    front, scheduler = engine.llm.llm_engine, engine.scheduler
    with engine.bursts_of(4), engine.counting():
        front.add_request("running", {"prompt_token_ids": [5]}, greedy(40))
        with patch.object(scheduler.roster, "stock_only", waiting):
            for _ in range(4):
                front.step()
        engine.drain()
    assert engine.stats["burst_tokens"] == 39


def test_an_idle_engine_reports_what_it_still_holds_once(engine, zero_log):
    scheduler = engine.scheduler
    engine.generate([[5, 6]], greedy(20))
    engine.assert_idle()
    assert "idle engine" not in zero_log.text
    pool, queries = scheduler.kv_cache_manager.block_pool, engine.runner.executor.queries
    blocks = pool.get_new_blocks(2)
    with patch.object(scheduler.roster, "forget"), patch.object(queries, "free"):
        engine.generate([[5, 6]], greedy(20, temperature=1, seed=1))
        engine.drain()
    engine.generate([[5, 6]], greedy(20))
    engine.drain()
    pool.free_blocks(blocks)
    [line] = [line for line in zero_log.messages if "idle engine" in line]
    assert line.endswith(
        "0 booked tokens, 2 KV blocks, 1 requests in the planner, "
        "1 requests in the worker."
    )
