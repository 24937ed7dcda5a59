"""What only hardware can show. The end-to-end tests also run on a GPU if one is there."""

from unittest.mock import patch

import pytest
import torch
from vllm.platforms import current_platform

from tests.engines import Engine, greedy
from tests.models import random_prompts, save_model
from vllm_plugin_zero.executor import zero_overhead_stream

pytestmark = pytest.mark.gpu
PROMPTS = random_prompts([3, 16, 40])


def test_our_platform_is_active_and_still_counts_as_cuda():
    assert type(current_platform).__name__ == "ZeroCudaPlatform"
    assert current_platform.is_cuda()


def test_all_work_is_on_the_dedicated_stream(zero):
    stream, streams = zero_overhead_stream(zero.runner.device), set()
    replay = torch.cuda.CUDAGraph.replay

    def spy(graph):
        streams.add(torch.cuda.current_stream().cuda_stream)
        replay(graph)

    with patch.object(torch.cuda.CUDAGraph, "replay", spy):
        zero.generate(PROMPTS, greedy(40))
    assert streams == {stream.cuda_stream} != {torch.cuda.default_stream().cuda_stream}
    assert zero.runner.main_stream.cuda_stream == stream.cuda_stream


def test_a_round_is_one_graph_launch_and_a_burst_never_synchronises(zero):
    executor, launches = zero.runner.executor, []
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
        zero.generate(PROMPTS, greedy(40, temperature=0.8, top_p=0.9))
    assert sum(launches) == zero.stats["rounds"] == 39


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "TRITON_ATTN"])
def test_16_bit_attention_backends(tmp_path, backend):
    model = save_model(tmp_path, "qwen3", head_dim=64)
    options = {"dtype": "bfloat16", "attention_backend": backend}
    with Engine(model, **options) as zero, Engine(model, on=False, **options) as stock:
        # One row pads to nothing, so both run the same kernels on the same shapes.
        for prompt in PROMPTS:
            assert zero.generate([prompt], greedy(40)) == stock.generate(
                [prompt], greedy(40)
            )
            assert zero.stats["burst_tokens"] == 39
