"""MTP on hybrid and multimodal models, and block drafters, on both devices."""

import json
import re
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import transformers
from PIL import Image
from vllm.distributed import destroy_model_parallel
from vllm.platforms import current_platform

from tests import mock_gpu
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.e2e.options import assert_same_output
from tests.engines import Engine, greedy, slow
from tests.families.shapes import IMAGES
from tests.forks import serve
from tests.heads import SET_UPS
from tests.models import random_prompts
from tests.structures import REGEX, structured

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
K = 3
PROMPTS = random_prompts([3, 21, 9])
QUICK = "Qwen3.5+mtp", "Qwen3.5+3-module-mtp", "Gemma4+mtp", "dflash"
# The mock GPU is slow, and these differ from Qwen3.5 only inside the forward pass.
NAMES = [n for n in SET_UPS if not (CUDA and n in ("Qwen3.5-MoE+mtp", "Qwen3-Next+mtp"))]
LIMITS = {"max_model_len": 512, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 26}


@contextmanager
def started(name, folder, **speculation):
    target, config = SET_UPS[name](folder)
    options = LIMITS | {"max_num_batched_tokens": 512}
    options["speculative_config"] = config | {"num_speculative_tokens": K} | speculation
    if "VL" in name:
        options["limit_mm_per_prompt"] = {"video": 0}
    destroy_model_parallel()  # The groups of a dense engine have none for experts.
    if mock_gpu.is_active() and "Gemma" in name:  # It lacks FlashAttention 4.
        options["attention_backend"] = "TRITON_ATTN"
    start = (
        partial(cuda_engine, **UNCOMPILED | options)
        if CUDA
        else partial(Engine, **options)
    )
    with start(target) as engine:
        engine.name, engine.target = name, target
        yield engine


@pytest.fixture(scope="module", params=[n if n in QUICK else slow(n) for n in NAMES])
def engine(request, tmp_path_factory):
    with started(request.param, tmp_path_factory.mktemp("models")) as engine:
        yield engine


def assert_like_transformers(engine, output):
    """Logprobs too, which show a wrong state long before the tokens do."""
    kind = "ImageTextToText" if "VL" in engine.name else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        engine.target, dtype=torch.float32, attn_implementation="eager"
    )
    [answer], prompt = output.outputs, output.prompt_token_ids
    tokens = list(answer.token_ids)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    assert tokens == logits.argmax(-1).tolist()
    ours = [scores[t].logprob for scores, t in zip(answer.logprobs, tokens, strict=True)]
    assert ours == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=2e-3)


def check(engine, prompts, params):
    """Against transformers on the CPU, and against stock steps on CUDA."""
    if CUDA:
        with engine.stock_steps():
            expected = engine.outputs(prompts, params)
    with engine.bursts_of(3, K):
        outputs = engine.outputs(prompts, params)
    for index, output in enumerate(outputs):
        if CUDA:
            assert output.outputs[0].token_ids == expected[index].outputs[0].token_ids
        else:
            assert_like_transformers(engine, output)
    assert engine.stats["fallbacks"] == {}
    assert engine.stats["burst_tokens"] > 0
    return outputs


def test_greedy_tokens(engine):
    check(engine, PROMPTS, greedy(24 if CUDA else 60, logprobs=0))
    assert 0 < engine.stats["accepted"] < engine.stats["proposed"]
    engine.assert_idle()


def drafts_by_length(engine, params):
    """The longest request's drafts after each step. The others end before it."""
    front, states, seen = engine.llm.llm_engine, engine.runner.req_states, {}
    with engine.counting():
        for prompt, length in zip(PROMPTS, (params.max_tokens, 5, 9), strict=True):
            own = greedy(length, temperature=params.temperature, seed=1)
            front.add_request(str(length), {"prompt_token_ids": prompt}, own)
        while front.has_unfinished_requests():
            front.step()
            engine.runner.finish_bursts()
            for name, row in states.req_id_to_index.items():
                length = int(states.total_len.gpu[row]) - len(PROMPTS[0])
                if name.startswith(str(params.max_tokens)) and length < params.max_tokens:
                    seen[length] = states.draft_tokens[row].tolist()
    return seen


def assert_same_drafts(engine, params):
    with engine.stock_steps():
        expected = drafts_by_length(engine, params)
    with engine.bursts_of(1, K):
        assert drafts_by_length(engine, params) == expected
    assert engine.stats["rounds"] >= len(expected) - 2 > 3


def test_a_rounds_drafts_are_those_of_vllms_drafter(engine):
    assert_same_drafts(engine, greedy(24))


def test_across_a_blocks_end_after_a_stop_and_from_the_prefix_cache(engine):
    cache = engine.runner.cache_config
    size = cache.mamba_block_size if engine.runner.model_config.is_hybrid else 32
    assert cache.enable_prefix_caching and size < 400
    prompts = random_prompts([size - 6, size - 9], seed=1)
    whole, other = check(engine, prompts, greedy(22, logprobs=0))
    engine.llm.reset_prefix_cache()
    for end in range(11, 11 + (2 if CUDA else K + 2)):
        params = [greedy(22, logprobs=0), greedy(end, logprobs=0)]
        _, cut = check(engine, prompts, params)
        assert cut.outputs[0].token_ids == other.outputs[0].token_ids[:end]
    tokens = list(whole.outputs[0].token_ids)
    [again] = engine.outputs([prompts[0] + tokens[:16]], greedy(6, logprobs=0))
    if "Gemma" not in engine.name:  # vLLM keeps no window of its that ends there.
        assert again.num_cached_tokens == size
    if not CUDA:
        assert_like_transformers(engine, again)
    engine.assert_idle()


@pytest.mark.cpu
def test_after_preemption(engine):
    front, outputs = engine.llm.llm_engine, []
    with engine.bursts_of(2, K), engine.counting():
        for index, prompt in enumerate(PROMPTS):
            front.add_request(
                str(index), {"prompt_token_ids": prompt}, greedy(50, logprobs=0)
            )
        for step in range(99):
            if step in (3, 8):
                assert len(engine.scheduler.running) == len(PROMPTS)
                engine.scheduler.reset_prefix_cache(reset_running_requests=True)
            outputs += [output for output in front.step() if output.finished]
    assert len(outputs) == len(PROMPTS) and engine.stats["accepted"] > 0
    for output in outputs:
        assert_like_transformers(engine, output)
    engine.assert_idle()


def test_with_a_grammar_and_logprobs(engine):
    params = [greedy(30, **structured("regex")), greedy(12, logprobs=0 if CUDA else 2)]
    with engine.stock_steps():
        expected = engine.outputs(PROMPTS[:2], params)
    with engine.bursts_of(3, K):
        outputs = engine.outputs(PROMPTS[:2], params)
    assert outputs[0].outputs[0].token_ids == expected[0].outputs[0].token_ids
    if not CUDA:
        assert_same_output(outputs[1], expected[1], engine.name)
    assert engine.stats["burst_tokens"] > 11 and engine.stats["fallbacks"] == {}


def test_with_an_image(engine):
    if "VL" not in engine.name:
        pytest.skip("it takes no images")
    image = {"image": Image.new("RGB", (96, 64), "red")}
    prompt = {"prompt": IMAGES["Qwen3.5-VL"] + "what", "multi_modal_data": image}
    answers = []
    for mode in (engine.stock_steps(), engine.bursts_of(3, K)):
        with mode, engine.counting():
            params = greedy(30, temperature=0.5, seed=1)  # So the drafts matter too.
            outputs = engine.llm.generate([prompt, "only text"], params, use_tqdm=False)
        answers.append([output.outputs[0].token_ids for output in outputs])
    assert answers[0] == answers[1]
    assert 0 < engine.stats["accepted"] < engine.stats["proposed"]


@pytest.mark.parametrize("verifier", ["standard", "block"])
def test_sampled_block_drafts_are_verified_as_in_stock_steps(tmp_path, verifier):
    options = {
        "draft_sample_method": "probabilistic",
        "rejection_sample_method": verifier,
    }
    with started("dflash", tmp_path, **options) as engine:
        assert_same_drafts(engine, greedy(24, temperature=0.8))
        assert 0 < engine.stats["accepted"] < engine.stats["proposed"]


def test_lengths_set_by_batch_size(tmp_path):
    by_size = {"num_speculative_tokens_per_batch_size": [(1, 1, K), (2, 2, 1), (3, 4, 0)]}
    with started("dflash", tmp_path, **by_size) as engine:
        executor = engine.runner.executor
        with patch.object(executor, "launch", wraps=executor.launch) as launch:
            check(engine, PROMPTS, [greedy(n, logprobs=0) for n in (6, 16, 40)])
    shapes = {(len(call.args[0]), call.args[2]) for call in launch.call_args_list}
    assert shapes == {(1, K), (2, 1), (3, 0)}


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize("name", SET_UPS)
def test_through_vllm_serve(tmp_path, name):
    target, config = SET_UPS[name](tmp_path)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in LIMITS.items()]
    flags += "--dtype=float32", "--limit-mm-per-prompt", '{"video": 0}'
    flags += "--speculative-config", json.dumps(config | {"num_speculative_tokens": K})
    with serve(target, tmp_path, *flags) as server:
        ask = partial(server.client.completions.create, model=target, temperature=0)
        plain = ask(
            prompt=PROMPTS[0], max_tokens=80, logprobs=1, extra_body={"ignore_eos": True}
        )
        structure = {"structured_outputs": {"regex": REGEX}}
        guided = ask(prompt=PROMPTS[1], max_tokens=80, extra_body=structure)
        stats = server.stats()
    assert len(plain.choices[0].logprobs.token_logprobs) == 80
    assert re.fullmatch(REGEX, guided.choices[0].text)
    decoded = plain.usage.completion_tokens + guided.usage.completion_tokens - 2
    assert stats["burst_tokens"] >= 0.9 * decoded
    assert 0 < stats["accepted"] < stats["proposed"]
