"""Nothing changes memory under a burst, and no request's fault reaches another."""

import shutil
import threading
from functools import partial
from unittest.mock import patch

import pytest
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform

from benchmarks.soak.oracle import TARGETS, save_adapter
from tests import faults
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import Engine, greedy
from tests.models import random_prompts, transformers_gaps
from tests.structures import structured

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, **UNCOMPILED) if CUDA else Engine
LORA = {
    "enable_lora": True,
    "max_loras": 1,
    "max_num_seqs": 4,
    "lora_target_modules": [*TARGETS, "k_proj", "gate_proj"],
}
NEAR_TIE = 0.3 if CUDA else 0  # LoRA on CUDA needs 16 bits.
PROMPTS = random_prompts([4, 20])


@pytest.fixture(scope="module")
def adapters(llama, tmp_path_factory):
    """Two adapters, each with the folder of the model that has it merged in."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    return [
        (LoRARequest(str(n), n, str(folder)), save_adapter(folder, llama, n))
        for n, folder in enumerate(folders, 1)
    ]


@pytest.fixture(scope="module")
def engine(llama):
    with start(llama, **LORA) as engine:
        yield engine


def submit(engine, name, params, adapter=None, prompt=PROMPTS[0]):
    prompt = {"prompt_token_ids": prompt}
    engine.llm.llm_engine.add_request(name, prompt, params, lora_request=adapter)


def finish(engine):
    front, outputs = engine.llm.llm_engine, {}
    while front.has_unfinished_requests():
        outputs |= {output.request_id: output for output in front.step()}
    return outputs


def assert_right(model, output):
    tokens = list(output.outputs[0].token_ids)
    assert max(transformers_gaps(model, output.prompt_token_ids, tokens)) <= NEAR_TIE


@pytest.mark.parametrize("call", ["add_lora", "a function"])
def test_a_call_waits_for_the_burst_in_flight(engine, adapters, call):
    (first, merged), (second, _) = adapters
    executor, front = engine.runner.executor, engine.llm.llm_engine
    replay, go = executor._replay, threading.Event()

    def held_up(*args):
        go.wait(0.3)
        return replay(*args)

    with engine.bursts_of(8), engine.counting():
        # On CUDA too, a burst with a grammar is launched by another thread.
        submit(engine, "guided", greedy(30, **structured("json")), first)
        submit(engine, "plain", greedy(30), first)
        while not engine.scheduler.running or engine.scheduler.roster.preparing:
            front.step()
        with patch.object(executor, "_replay", held_up):
            front.step()
            if call == "add_lora":
                front.add_lora(second)
            else:
                front.collective_rpc(lambda worker: worker.model_runner.add_lora(second))
        go.set()
        outputs = finish(engine)
    assert engine.stats["burst_tokens"] > 40
    assert_right(merged, outputs["plain"])


def test_steps_do_not_wait(engine):
    with engine.bursts_of(2), patch.object(engine.runner, "finish_bursts") as waited:
        submit(engine, "plain", greedy(12))
        finish(engine)
    waited.assert_not_called()


def test_a_request_that_waits_for_a_slot_leaves_bursts_long(engine, adapters):
    with engine.bursts_of(8), engine.counting():
        for name, (adapter, _) in zip("ab", adapters, strict=True):
            submit(engine, name, greedy(17), adapter)
        outputs = finish(engine)
    assert (engine.stats["rounds"], engine.stats["bursts"]) == (32, 4)
    for name, (_, merged) in zip("ab", adapters, strict=True):
        assert_right(merged, outputs[name])


@pytest.mark.parametrize("when", ["on arrival", "in mid-answer", "with the switch off"])
def test_a_deleted_adapter_fails_its_request_alone(
    engine, adapters, llama, tmp_path, zero_log, when
):
    if when == "with the switch off":
        if CUDA:
            pytest.skip("the platform is then vLLM's own")
        engine = start(llama, on=False, **LORA)
    (source, merged), (other, _) = adapters
    path, front = tmp_path / "adapter", engine.llm.llm_engine
    adapter = LoRARequest(
        when, 10 + len(when), str(shutil.copytree(source.lora_path, path))
    )
    front.add_lora(adapter)
    submit(engine, "neighbour", greedy(60))
    submit(engine, "victim", greedy(60), adapter, PROMPTS[1])
    if when == "in mid-answer":
        front.step(), front.step()
    shutil.rmtree(path)
    front.add_lora(other)  # Evicts it.
    with engine.counting():
        outputs = finish(engine)
    assert outputs["victim"].outputs[0].finish_reason == "error"
    assert f"The adapter {when} cannot be loaded" in zero_log.text
    assert (engine.stats["bursts"] > 0) == (when != "with the switch off")
    assert_right(llama, outputs["neighbour"])

    # What was computed without the adapter is not in the prefix cache.
    shutil.copytree(source.lora_path, path)
    submit(engine, "again", greedy(9), adapter, PROMPTS[1])
    assert_right(merged, finish(engine)["again"])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (faults.wrong_logits, "self-check failed"),
        pytest.param(faults.host_read, "recording failed", marks=pytest.mark.cpu),
    ],
)
def test_a_failed_start_up_leaves_no_dummy_adapter(llama, adapters, fault, reason):
    (adapter, merged), _ = adapters
    with fault(), start(llama, bursts=False, **LORA) as engine:
        assert engine.runner.blocker == reason
        submit(engine, "first", greedy(9), adapter)
        assert_right(merged, finish(engine)["first"])


@pytest.mark.cpu
def test_a_later_recording_that_fails_means_stock_steps(engine, llama):
    engine.drain()
    with engine.bursts_of(2), faults.host_read(), engine.counting():
        submit(engine, "new shape", greedy(20, temperature=1, min_p=0.999))
        assert_right(llama, finish(engine)["new shape"])
    assert engine.stats["fallbacks"]["recording failed"] >= 15
    engine.generate(PROMPTS[:1], greedy(9))
    assert (engine.stats["burst_tokens"], engine.stats["fallbacks"]) == (8, {})


@pytest.mark.cpu
def test_only_so_many_recordings_are_kept(engine, llama):
    recordings = engine.runner.executor.recordings
    few = patch("vllm_plugin_zero.executor.recordings._MOST_ON_DEMAND", 2)
    with engine.bursts_of(4), few:
        engine.drain()
        recordings.discard()
        for size in (1, 2, 1, 3):
            engine.generate(PROMPTS[:1] * size, greedy(5))
            assert engine.stats["burst_tokens"] == 4 * size
    assert [shape.batch_size for shape in recordings.by_shape] == [1, 3]
