"""The drafter's 4-bit head, on both devices."""

from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
from vllm.platforms import current_platform

from tests import faults, models
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.e2e import gpu_pacing
from tests.e2e.test_speculation import speculation
from tests.engines import Engine, greedy
from tests.forks import CONTEXT

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
KERNELS = f"vllm_plugin_zero.{current_platform.device_type}.stage_kernels.draft_head"
K, PROMPTS = 3, models.random_prompts([3, 9])
# An answer that repeats itself, and that no drafter expects.
MONOTONOUS = {"allowed_token_ids": [200]}


def start(target, config, **options):
    options["speculative_config"] = config | {"num_speculative_tokens": K}
    if CUDA:
        return cuda_engine(target, **UNCOMPILED | {"max_num_seqs": 2} | options)
    return Engine(target, **options)


def drafting_for_itself(folder):
    target = models.save_model(folder, "llama", num_hidden_layers=1)
    return target, {"method": "draft_model", "model": target}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Its drafts are all right, as long as nothing is wrong with them."""
    set_up = drafting_for_itself(tmp_path_factory.mktemp("model"))
    options = gpu_pacing.OPTIONS | {"env": gpu_pacing.ENV, "enable_sleep_mode": True}
    with start(*set_up, **options) as engine, engine.bursts_of(8, K):
        yield engine


def acceptance(engine, params, prompts=PROMPTS):
    with engine.stock_steps():
        expected = engine.generate(prompts, params)
    assert engine.generate(prompts, params) == expected
    assert engine.stats["fallbacks"] == {}
    return engine.stats["accepted"] / engine.stats["proposed"]


@contextmanager
def spoilt_copy(engine):
    head = engine.runner.draft_head
    with torch.inference_mode():
        head._packed.codes.zero_()
        yield
        engine.drain()
        head._repack()


@pytest.mark.parametrize(("vocab", "depth"), [(1000, 192), (20000, 128)])
def test_the_copy_picks_the_real_heads_token_from_a_third_of_the_bytes(vocab, depth):
    device, kernels = current_platform.device_type, import_module(KERNELS)
    torch.manual_seed(0)
    weight, x = torch.randn(vocab, depth).bfloat16(), torch.randn(6, depth).bfloat16()
    weight[7] = 0
    packed = kernels.pack_head(
        weight.to(device) * torch.rand(depth).to(weight).to(device)
    )
    kernels.repack_head(packed, weight.to(device))
    logits = kernels.head_logits(x.to(device), packed, weight.to(device)).float().cpu()
    exact = x.float() @ weight.float().T
    assert 0.02 < (logits - exact).std() / exact.std() < 0.15
    best = exact.topk(2)
    torch.testing.assert_close(
        logits.gather(1, best.indices), best.values, rtol=0.005, atol=0
    )
    if vocab > 1000:  # The smaller one is padded.
        assert sum(p.nbytes for p in packed if torch.is_tensor(p)) < weight.nbytes / 3


def test_rounds_draft_with_the_copy_and_verify_without_it(engine):
    assert acceptance(engine, greedy(20)) > 0.9
    with spoilt_copy(engine):
        assert acceptance(engine, greedy(20)) < 0.5


def test_a_seed_yields_what_it_does_in_stock_steps(engine):
    seeded = greedy(24, temperature=1.0, seed=3, allowed_token_ids=[*range(100, 200)])
    with spoilt_copy(engine):
        acceptance(engine, [seeded, greedy(24)])


def flip_heads(runner):
    both = runner.get_model(), runner.get_draft_model()
    for weight in {model.lm_head.weight for model in both}:
        weight.data.copy_(weight.data.flip(0))


def test_the_copy_follows_weights_that_change_between_batches(engine):
    before = engine.generate(PROMPTS, greedy(20))
    engine.drain()
    flip_heads(engine.runner)
    assert acceptance(engine, greedy(20)) > 0.9
    assert engine.generate(PROMPTS, greedy(20)) != before


def test_the_copy_follows_weights_that_change_in_mid_answer(engine):
    front, head = engine.llm.llm_engine, engine.runner.draft_head
    front.add_request("long", {"prompt_token_ids": PROMPTS[0]}, greedy(90))
    front.step(), front.step()
    with patch.object(head, "_repack", wraps=head._repack) as repack:
        engine.llm.collective_rpc(lambda worker: flip_heads(worker.model_runner))
        engine.drain()
    assert repack.call_count == 1
    engine.llm.reset_prefix_cache()


def test_a_repack_that_fails_costs_only_drafts_until_the_next(engine, zero_log):
    engine.drain()
    flip_heads(engine.runner)
    with patch(f"{KERNELS}.repack_head", side_effect=MemoryError("no room")):
        assert acceptance(engine, greedy(20)) < 0.9
    assert "The 4-bit draft head keeps its old weights: no room" in zero_log.text
    assert acceptance(engine, greedy(20)) > 0.9


def test_after_sleep(engine):
    engine.llm.sleep(level=1)
    engine.llm.wake_up()
    assert acceptance(engine, greedy(20)) > 0.9


@pytest.mark.slow
def test_the_log_names_the_copy_and_a_switch_turns_it_off(tmp_path, zero_log):
    set_up = speculation("mtp", tmp_path)
    with start(*set_up, env={"VLLM_ZERO_STOCK_DRAFTS": "1"}) as off:
        assert off.runner.draft_head is None
    assert "4-bit head" not in zero_log.text
    with start(*set_up) as on:
        assert "drafting by mtp with a 4-bit head of" in zero_log.text
        if CUDA:
            more = on.runner.model_memory_usage - off.runner.model_memory_usage
            assert more == pytest.approx(on.runner.draft_head.nbytes, abs=4096)


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["eagle3", "ngram"])
def test_a_short_head_or_none_is_left_alone(tmp_path, name):
    with start(*speculation(name, tmp_path)) as engine:
        assert engine.runner.draft_head is None


def zero_logits(x, packed, weight):
    """As from a kernel whose launch failed unnoticed."""
    return x.new_zeros(len(x), len(weight))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("kernel", "fault", "cause"),
    [
        ("pack_head", MemoryError("no room"), "no room"),
        ("head_logits", zero_logits, "4-bit logits are off"),
    ],
)
def test_a_copy_that_fails_costs_only_its_gain(tmp_path, zero_log, kernel, fault, cause):
    with (
        patch(f"{KERNELS}.{kernel}", side_effect=fault),
        start(*drafting_for_itself(tmp_path)) as engine,
        engine.bursts_of(8, K),
    ):
        assert acceptance(engine, greedy(20)) > 0.9
    assert f"the 4-bit draft head failed: {cause}" in zero_log.text


@pytest.mark.parametrize(
    ("fault", "draft"), [(faults.wrong_draft_head, 1), (faults.later_drafts_skipped, 2)]
)
def test_start_up_notices_broken_drafts(tmp_path, zero_log, fault, draft):
    with fault(), start(*drafting_for_itself(tmp_path), bursts=False) as engine:
        assert engine.runner.blocker == "self-check failed"
    assert f"a round gave another draft {draft} than a stock step" in zero_log.text


def on_two_ranks(target, config):
    env = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    options = {"tensor_parallel_size": 2, "env": env, "bursts": False}
    with start(target, config, **options) as engine:
        answers = engine.generate(PROMPTS, [greedy(40), greedy(40, **MONOTONOUS)])
        return answers, engine.stats, engine.llm.collective_rpc(has_copy)


def has_copy(worker):
    return worker.model_runner.draft_head is not None


@pytest.mark.slow
@pytest.mark.cpu
def test_tensor_parallelism(tmp_path):
    target, config = drafting_for_itself(tmp_path)
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        answers, stats, copies = pool.submit(on_two_ranks, target, config).result()
    with Engine(target, on=False) as plain:
        assert answers == plain.generate(PROMPTS, [greedy(40), greedy(40, **MONOTONOUS)])
    assert copies == [True, True] and stats["accepted"] > 20
