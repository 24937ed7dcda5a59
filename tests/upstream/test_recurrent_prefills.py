"""Prefills of a hybrid model with MTP. A test named `still_...` expires its patch."""

from contextlib import contextmanager

import pytest
import torch
import transformers
from vllm.v1.core.sched.scheduler import Scheduler

from tests.engines import greedy
from tests.heads import SET_UPS
from tests.models import random_prompts
from tests.upstream.test_patches import CUDA, start, unpatched
from vllm_plugin_zero.upstream.patches import recurrent_prefills

pytestmark = [pytest.mark.gpu] * CUDA
K = 3
ROUNDING = 0.1 if CUDA else 2e-3


@contextmanager
def started(name, folder, **options):
    target, config = SET_UPS[name](folder)
    options["speculative_config"] = config | {"num_speculative_tokens": K}
    if CUDA:  # The kernels of gated delta layers do not take float32.
        options["dtype"] = "bfloat16"
    with start(
        target, max_model_len=512, kv_cache_memory_bytes=1 << 26, **options
    ) as engine:
        engine.reference = transformers.AutoModelForCausalLM.from_pretrained(target)
        yield engine


def error(engine, output):
    """The largest distance of an answer's logprobs from those of transformers."""
    [answer], prompt = output.outputs, output.prompt_token_ids
    tokens = list(answer.token_ids)
    with torch.no_grad():
        logits = engine.reference(torch.tensor([prompt + tokens[:-1]])).logits[0]
    exact = logits[len(prompt) - 1 :].log_softmax(-1)
    rows = zip(answer.logprobs, exact, tokens, strict=True)
    return max(abs(ours[t].logprob - theirs[t].item()) for ours, theirs, t in rows)


def join(engine, prompt, beside, steps_later):
    """The output for `prompt`, or None if the engine makes no headway with it."""
    front, outputs = engine.llm.llm_engine, {}
    with engine.bursts_of(2, K), engine.counting():
        front.add_request("other", {"prompt_token_ids": beside}, greedy(40))
        for _ in range(steps_later):
            front.step()
        front.add_request("new", {"prompt_token_ids": prompt}, greedy(7, logprobs=0))
        for _ in range(100):
            if front.has_unfinished_requests():
                outputs |= {o.request_id: o for o in front.step() if o.finished}
    front.abort_request(["new"])
    engine.assert_idle()
    return outputs.get("new")


@pytest.fixture(scope="module")
def mtp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    with started("Qwen3.5+mtp", folder, max_num_batched_tokens=512) as engine:
        yield engine


def error_of_one_token_prompts(engine):
    [other] = random_prompts([9])
    return max(error(engine, join(engine, [token], other, 1)) for token in (10, 11, 12))


def test_a_one_token_prompt_joins_running_requests(mtp):
    assert error_of_one_token_prompts(mtp) < ROUNDING
    assert mtp.stats["burst_tokens"] > 0
    assert mtp.scheduler.dynamic_sd_lookup is None


def test_still_needs_one_token_prompts_unpadded(mtp):
    with unpatched(Scheduler, "schedule"):
        assert error_of_one_token_prompts(mtp) > 2 * ROUNDING


def test_a_prefix_hit_that_leaves_one_token(mtp):
    """vLLM pads this one too, and rightly runs it as a decode."""
    size = mtp.scheduler.block_size
    prompt, other = random_prompts([size + 1, 9], seed=1)
    for cached in (0, size):
        output = join(mtp, prompt, other, 1)
        assert output.num_cached_tokens == cached
        assert error(mtp, output) < ROUNDING


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """Its budget of tokens cuts every prompt that is longer than a block."""
    folder = tmp_path_factory.mktemp("modules")
    with started("Qwen3.5+3-module-mtp", folder, max_num_batched_tokens=40) as engine:
        assert engine.scheduler.block_size > 40
        yield engine


@pytest.mark.parametrize("past", range(1, K + 1))
def test_a_prompt_that_ends_just_past_a_block(modules, past):
    size = modules.scheduler.block_size
    prompt, other = random_prompts([size + past, 30], seed=past)
    output = join(modules, prompt, other, 0)
    assert output is not None
    assert error(modules, output) < ROUNDING and modules.stats["burst_tokens"] > 0
    # The state that the prefill left in the cache is that of the block's end.
    longer = [*prompt, *output.outputs[0].token_ids]
    [again] = modules.outputs([longer], greedy(4, logprobs=0))
    assert again.num_cached_tokens == size or past == 1  # Then vLLM keeps none.
    assert error(modules, again) < ROUNDING


def test_still_needs_help_at_a_blocks_end(modules):
    prompt, other = random_prompts([modules.scheduler.block_size + 2, 30], seed=9)
    with unpatched(Scheduler, recurrent_prefills.CLIP):
        assert join(modules, prompt, other, 0) is None
