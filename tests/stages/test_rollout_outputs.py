"""Routed experts and sampling masks, on both devices."""

import re
import runpy
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from vllm.distributed import destroy_model_parallel
from vllm.platforms import current_platform

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import Engine, greedy, slow
from tests.families.shapes import FAMILIES
from tests.models import random_prompts
from tests.structures import structured
from vllm_plugin_zero.stages.options import rollout_outputs

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, **UNCOMPILED) if CUDA else Engine
PROMPTS = random_prompts([5, 21])
OUTPUTS = {
    "enable_return_routed_experts": True,
    "return_sampling_mask": True,
    "logprobs_mode": "processed_logprobs",
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
}
sampled = partial(greedy, temperature=1, top_k=5, top_p=0.9, seed=1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    destroy_model_parallel()  # The groups of a dense engine have none for experts.
    return FAMILIES["Qwen3-MoE"](tmp_path_factory.mktemp("experts"))


@pytest.fixture(scope="module", params=["plain", "drafts", slow("sync")])
def engine(request, model):
    options = {"async_scheduling": request.param != "sync", "num_gpu_blocks_override": 14}
    if request.param != "plain":
        config = {"method": "ngram", "prompt_lookup_min": 1, "num_speculative_tokens": 2}
        options["speculative_config"] = config
    with start(model, **OUTPUTS | options) as engine:
        yield engine


def replay(outputs):
    answers = [answer for output in outputs for answer in output.outputs]
    return [
        (list(a.token_ids), a.sampling_mask.token_ids, np.sort(a.routed_experts).tolist())
        for a in answers
    ]


def assert_like_transformers(model, output):
    reference = transformers.AutoModelForCausalLM.from_pretrained(model)
    for answer in output.outputs:
        ids = torch.tensor([output.prompt_token_ids + list(answer.token_ids)[:-1]])
        with torch.no_grad():
            result = reference(ids, output_router_logits=True)
        experts = torch.stack(result.router_logits, 1).topk(2).indices.sort().values
        assert np.sort(answer.routed_experts).tolist() == experts.tolist()
        best = (
            result.logits[0, len(output.prompt_token_ids) - 1 :].topk(5).indices.tolist()
        )
        masks = zip(answer.token_ids, answer.sampling_mask.token_ids, best, strict=True)
        for token, mask, ranked in masks:
            assert token in mask and set(mask) == set(ranked[: len(mask)])


def test_they_equal_those_of_stock_steps(engine, model):
    with engine.stock_steps():
        [whole] = engine.generate(PROMPTS[:1], sampled(20))
        params = [sampled(20, stop_token_ids=whole.tokens[5:6]), sampled(30, n=2)]
        expected = engine.outputs(PROMPTS, params)
    with engine.bursts_of(4, engine.scheduler.num_spec_tokens):
        outputs = engine.outputs(PROMPTS, params)
    assert replay(outputs) == replay(expected)
    assert outputs[0].outputs[0].finish_reason == "stop"
    assert engine.stats["burst_tokens"] > 55 and engine.stats["fallbacks"] == {}
    for output in outputs if not CUDA else ():
        assert_like_transformers(model, output)
    engine.assert_idle()


def test_with_a_grammar(engine):
    params = sampled(30, **structured("choice"))
    with engine.bursts_of(4):
        [output] = engine.outputs(PROMPTS[:1], params)
    [(tokens, masks, experts)] = replay([output])
    assert masks[1:] == [[token] for token in tokens[1:]] or tokens[0] == 77  # "n"
    assert len(experts) == len(PROMPTS[0]) + len(tokens) - 1
    assert engine.stats["burst_tokens"] == len(tokens) - 1


@pytest.mark.cpu
def test_with_arrivals_and_preemption(engine, model):
    front, scheduler, outputs = engine.llm.llm_engine, engine.scheduler, []
    spy = patch.object(scheduler, "_preempt_request", wraps=scheduler._preempt_request)
    with engine.bursts_of(3), engine.counting(), spy as preempted:
        for step in range(150):
            if step in (0, 2, 5):
                prompt = {"prompt_token_ids": PROMPTS[1][step:]}
                front.add_request(str(step), prompt, sampled(70, seed=step))
            outputs += [output for output in front.step() if output.finished]
    assert preempted.call_count > 0
    assert len(outputs) == 3 and engine.stats["burst_tokens"] > 170
    for output in outputs:
        assert_like_transformers(model, output)
    engine.assert_idle()


def test_a_wider_mask_takes_stock_steps(engine):
    [output] = engine.outputs(PROMPTS[:1], sampled(4, top_k=257, top_p=1))
    assert [*engine.stats["fallbacks"]] == ["sampling mask with top_k above 256"]
    assert {len(mask) for mask in output.outputs[0].sampling_mask.token_ids} == {256}


@pytest.mark.cpu
@pytest.mark.parametrize("stage", ["RoutedExperts", "SamplingMasks"])
def test_the_self_check_notices_a_stage_that_keeps_nothing(model, stage):
    with (
        patch.object(getattr(rollout_outputs, stage), "run", lambda *args: None),
        start(model, bursts=False, **OUTPUTS) as engine,
    ):
        assert engine.runner.blocker == "self-check failed"


@pytest.mark.slow
@pytest.mark.cpu
def test_the_example(llama, capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "rollouts.py")["main"](llama)
    counts = [*map(int, re.findall(r"(\d+) tokens from bursts", capsys.readouterr().out))]
    assert 0 < counts[0] < counts[1] < counts[2]
