"""What a round cannot do runs through the stock step, and is counted."""

import logging

import pytest
from vllm.exceptions import VLLMValidationError

from tests.engines import Engine, greedy
from tests.models import random_prompts

PROMPTS = random_prompts([4, 9])


def test_a_malformed_stop_sequence_is_only_that_requests_error(zero):
    with pytest.raises(VLLMValidationError, match="not a token id from 0 to 255"):
        zero.generate(PROMPTS, greedy(5, extra_args={"stop_token_sequences": [[256]]}))
    assert len(zero.generate(PROMPTS, greedy(5))[0].tokens) == 5


def assert_runs_stock_steps(caplog, stock, engine, reason):
    assert engine.generate(PROMPTS, greedy(20)) == stock.generate(PROMPTS, greedy(20))
    assert engine.stats["bursts"] == 0
    assert engine.stats["fallbacks"] == {reason: 19}
    [line] = [r for r in caplog.records if "stock steps only" in r.getMessage()]
    assert line.levelno == logging.WARNING
    assert reason in line.getMessage()


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        (
            "--scheduler-cls",
            {"scheduler_cls": "vllm.v1.core.sched.async_scheduler.AsyncScheduler"},
        ),
        ("--enable-prompt-embeds", {"enable_prompt_embeds": True}),
    ],
)
def test_an_engine_that_cannot_burst_says_why(llama, stock, zero_log, reason, options):
    with Engine(llama, bursts=False, **options) as engine:
        assert_runs_stock_steps(zero_log, stock, engine, reason)
