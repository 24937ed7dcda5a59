"""`reset_prefix_cache` in an engine that returns routed experts, as in an RL loop."""

from functools import partial

import numpy as np
import pytest
from vllm.distributed import destroy_model_parallel
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import Engine, greedy
from tests.families.shapes import FAMILIES
from tests.models import random_prompts
from tests.structures import structured
from tests.upstream.test_patches import unpatched

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
OPTIONS = {"enable_return_routed_experts": True, "max_num_seqs": 2}
start = partial(cuda_engine, dtype="float32", **UNCOMPILED) if CUDA else Engine
[PROMPT] = random_prompts([21])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    destroy_model_parallel()  # The groups of a dense engine have none for experts.
    return FAMILIES["Qwen3-MoE"](tmp_path_factory.mktemp("experts"))


# With the switch off, a GPU runs on vLLM's own platform.
@pytest.fixture(scope="module", params=["on"] if CUDA else ["on", "off"])
def engine(request, model):
    env = {"VLLM_ZERO_MAX_ROUNDS": "2"}
    with start(model, on=request.param == "on", env=env, **OPTIONS) as engine:
        engine.switch_is_on = request.param == "on"
        yield engine


def rollout(output):
    [answer] = output.outputs
    return list(answer.token_ids), np.sort(answer.routed_experts).tolist()


def answer_and_reset(engine):
    """Returns the request's parameters and its rollout."""
    [whole] = engine.generate([PROMPT], greedy(6))
    params = greedy(30, stop_token_ids=whole.tokens[-1:])
    [output] = engine.outputs([PROMPT], params)
    assert engine.core.batch_queue  # A step beyond the stop id is in flight.
    assert engine.llm.reset_prefix_cache()
    return params, rollout(output)


def test_after_an_answer(engine):
    params, expected = answer_and_reset(engine)
    for cached in (0, 16):
        [output] = engine.outputs([PROMPT], params)
        assert (rollout(output), output.num_cached_tokens) == (expected, cached)
    assert bool(engine.stats["burst_tokens"]) == engine.switch_is_on


@pytest.mark.parametrize("options", [{}, structured("regex")], ids=["plain", "grammar"])
def test_in_mid_run(engine, options):
    """With a grammar, a stock step also waits unsampled beside the engine's queue."""
    params, front = greedy(16, **options), engine.llm.llm_engine
    [expected] = engine.outputs([PROMPT], params)
    engine.drain()
    front.add_request("0", {"prompt_token_ids": PROMPT}, params)
    resets, outputs = 0, []
    with engine.counting():
        while front.has_unfinished_requests():
            outputs += front.step()
            tokens = sum(
                request.num_output_tokens for request in engine.scheduler.running
            )
            if resets < 2 and tokens > 4 * resets and engine.core.batch_queue:
                resets += engine.llm.reset_prefix_cache(reset_running_requests=True)
    assert resets == 2 and rollout(outputs[-1]) == rollout(expected)
    assert bool(engine.stats["burst_tokens"]) == engine.switch_is_on


@pytest.mark.cpu
def test_still_needs_the_patch(model):
    with start(model, on=False, **OPTIONS) as engine:
        with unpatched(EngineCore, "reset_prefix_cache"):
            params, _ = answer_and_reset(engine)
        with pytest.raises(AssertionError, match="changed with output in flight"):
            engine.outputs([PROMPT], params)
