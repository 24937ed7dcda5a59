"""A prefill that joins bursting requests runs as it would in stock vLLM."""

import os
from unittest.mock import patch

import pytest
from PIL import Image
from vllm.distributed import destroy_model_parallel

from tests import models
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.e2e import traffic
from tests.engines import greedy
from tests.families.shapes import FAMILIES, IMAGES
from tests.families.test_families import PIXELS

pytestmark = pytest.mark.gpu
# vLLM's default kinds of graph, in few sizes.
SIZES = {
    "prefill_cudagraph_capture_token_sizes": [32],
    "decode_cudagraph_capture_request_sizes": [1],
}
OPTIONS = UNCOMPILED | {"compilation_config": SIZES, "enable_prefix_caching": False}


def test_an_image_leaves_no_trace_in_the_next_prompt(tmp_path):
    """Qwen3-VL clears an image's features behind a branch on the host."""

    def text_alone():
        [output] = engine.outputs([[9, 8, 7, 6, 5, 4, 3, 9]], greedy(3, logprobs=0))
        return output.outputs[0].cumulative_logprob

    destroy_model_parallel()
    options = OPTIONS | {"limit_mm_per_prompt": {"video": 0}}
    with cuda_engine(FAMILIES["Qwen3-VL"](tmp_path), **options) as engine:
        front, before = engine.llm.llm_engine, text_alone()
        picture = {"image": Image.fromarray(PIXELS)}
        prompt = {"prompt": IMAGES["Qwen3-VL"], "multi_modal_data": picture}
        with engine.bursts_of(2), engine.counting():
            front.add_request("text", {"prompt_token_ids": [5]}, greedy(16))
            for _ in range(4):
                front.step()
            front.add_request("image", prompt, greedy(1))
            engine.drain()
        assert engine.stats["burst_tokens"] > 8
        assert text_alone() == before


def test_a_prompt_of_one_token_gets_a_tile_schedule_that_fits(tmp_path):
    """At this head size, the schedule's layout depends on the longest query."""
    model = models.save_model(tmp_path, "qwen3", head_dim=64)
    prompts = models.random_prompts([9, 1])
    graphs = SIZES | {"mode": 0, "cudagraph_mode": "FULL_AND_PIECEWISE"}
    with (
        # This gives piecewise graphs without torch.compile.
        patch.dict(os.environ, VLLM_USE_BREAKABLE_CUDAGRAPH="1"),
        cuda_engine(model, **OPTIONS | {"compilation_config": graphs}) as engine,
    ):
        with engine.bursts_of(2), engine.counting():
            answers = traffic.play(engine, traffic.staggered(prompts, 10, gap=4))
        assert engine.stats["burst_tokens"] > 0
    for index, prompt in enumerate(prompts):
        assert max(models.transformers_gaps(model, prompt, answers[index].tokens)) < 0.3


@pytest.mark.mock_gpu
def test_vllm_still_needs_the_schedule_of_a_sliding_window_fitted(tmp_path):
    from tests.mock_gpu.native import take_violations

    model = models.save_model(tmp_path, "mistral", sliding_window=20)
    with cuda_engine(model, **UNCOMPILED):
        assert take_violations() == []
    with (
        patch("vllm_plugin_zero.cuda.flash_metadata._as_captured", lambda _, same: same),
        cuda_engine(model, bursts=False, **UNCOMPILED),
    ):
        assert "of another layout" in str(take_violations())
