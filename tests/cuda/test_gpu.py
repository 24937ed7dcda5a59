"""The CUDA path with vLLM's defaults."""

import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
from vllm.config import CompilationMode
from vllm.platforms import current_platform

from tests import models
from tests.cuda.engines import PROMPTS, assert_bursts_equal_stock_steps, cuda_engine
from tests.e2e.options import OPTIONS, assert_same_output, random_request
from tests.engines import MAX_MODEL_LEN, greedy
from vllm_plugin_zero.executor import zero_overhead_stream

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def engine(llama):
    with cuda_engine(llama) as engine:
        yield engine


def test_these_are_the_defaults_on_our_platform(engine):
    assert type(current_platform).__name__ == "ZeroCudaPlatform"
    assert current_platform.is_cuda()
    runner = engine.runner
    assert runner.compilation_config.mode == CompilationMode.VLLM_COMPILE
    assert runner.extensible_kv_cache is not None
    assert runner.model_config.using_transformers_backend()
    if torch.cuda.get_device_capability() == (9, 0):
        assert runner.attn_groups[0][0].get_metadata_builder().aot_schedule  # FA 3.


def test_rounds_follow_vllms_capture_sizes(engine):
    recorded = {shape.batch_size for shape in engine.runner.executor.recordings.by_shape}
    graphs = engine.runner.cudagraph_manager.graphs
    decoding = {graph.num_reqs for graph in graphs if graph.uniform_token_count}
    assert recorded == decoding == {1, 2, 4}


def test_greedy_tokens_are_stocks_and_near_transformers(engine, llama):
    answers = assert_bursts_equal_stock_steps(engine)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        assert max(models.transformers_gaps(llama, prompt, answer.tokens)) < 0.3


def test_requests_that_queue_stop_and_reach_the_length_limit(engine):
    prompts = models.random_prompts([5, 9, 30, 2, 17, MAX_MODEL_LEN - 9])
    stops = {"stop_token_ids": list(range(10, 250, 24))}
    params = [greedy(count, **stops) for count in (4, 30, 9, 17, 2)] + [greedy(50)]
    answers = assert_bursts_equal_stock_steps(engine, params, prompts)
    assert {answer.finish_reason for answer in answers} == {"stop", "length"}


# In 16 bits, equal logprobs are listed in any order. The features test has them.
@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "logprobs"])
def test_each_request_option(engine, name):
    prompt, params = random_request(random.Random(3), [name])
    with engine.stock_steps():
        [expected] = engine.outputs([prompt], params)
    assert_same_output(engine.outputs([prompt], params)[0], expected, name)
    assert engine.stats["burst_tokens"] > 0


def test_all_work_is_on_the_dedicated_stream(engine):
    stream, streams = zero_overhead_stream(engine.runner.device), set()
    replay = torch.cuda.CUDAGraph.replay

    def spy(graph):
        streams.add(torch.cuda.current_stream().cuda_stream)
        replay(graph)

    # As on the new thread on which Ray runs steps.
    torch.cuda.set_stream(torch.cuda.default_stream())
    with patch.object(torch.cuda.CUDAGraph, "replay", spy):
        engine.generate(PROMPTS, greedy(20))
    assert engine.stats["bursts"] > 0
    assert streams == {stream.cuda_stream} != {torch.cuda.default_stream().cuda_stream}
    assert engine.runner.main_stream.cuda_stream == stream.cuda_stream


def test_a_round_is_two_graph_launches_and_a_burst_never_synchronises(engine):
    executor, launches = engine.runner.executor, []
    launch, replay = executor.launch, torch.cuda.CUDAGraph.replay

    def strict_launch(*args):
        torch.cuda.set_sync_debug_mode("error")
        try:
            with patch.object(torch.cuda.CUDAGraph, "replay", autospec=True) as counted:
                counted.side_effect = replay
                return launch(*args)
        finally:
            launches.append(counted.call_count)
            torch.cuda.set_sync_debug_mode("default")

    with patch.object(executor, "launch", strict_launch):
        engine.generate(PROMPTS, greedy(20, temperature=0.8, top_k=9, top_p=0.9))
    assert sum(launches) / 2 == engine.stats["rounds"] == 19


@pytest.mark.mock_gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7},
        {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
        {"temperature": 0.7, "top_p": 0.8, "repetition_penalty": 1.05},
        {"temperature": 1, "logprobs": 1},
        {"temperature": 0.6, "top_p": 0.9, "logprobs": 5},
    ],
    ids=str,
)
def test_a_step_of_one_round_launches_no_more_than_a_stock_step(engine, options):
    from tests.mock_gpu.native import state

    def work(tokens):
        before = np.array([state.launches, state.bytes_to_host])
        engine.generate(PROMPTS[:2], greedy(tokens, **options))
        engine.drain()
        return np.array([state.launches, state.bytes_to_host]) - before

    with engine.stock_steps():
        work(2)
        stock = (work(8) - work(4)) / 4
    with engine.bursts_of(1):
        ours = (work(8) - work(4)) / 4
    print("WORK", options, stock, ours)
    assert engine.stats["bursts"] == engine.stats["rounds"] == 3
    assert 0 < ours[0] <= stock[0]
    assert ours[1] <= 1024  # The results of two requests, and one token's logprobs each.


def test_all_steps_follow_weights_that_move(engine, zero_log):
    """Last, since it leaves the engine without graphs."""

    def decode():
        return assert_bursts_equal_stock_steps(engine, greedy(12), PROMPTS[:1])

    name = "layers.0.mlp.down_proj.weight"
    weights = engine.runner.model.named_parameters()
    [weight] = [value for key, value in weights if key.endswith(name)]
    before, old = decode(), weight.data.neg_()
    in_place = decode()
    assert "The weights have moved" not in zero_log.text
    weight.data = -old
    assert decode() == before != in_place
    assert "The weights have moved" in zero_log.text
