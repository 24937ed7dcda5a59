"""Sleep gives memory back, and a woken engine bursts to the same tokens."""

import mmap

import numpy as np
import psutil
import pytest
import torch

from tests import models
from tests.engines import Engine, greedy

pytestmark = pytest.mark.cpu
PROMPTS = models.random_prompts([3, 20])
MIB = 1 << 20
KV_BYTES = 64 * MIB
KEPT = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    with Engine(
        models.save_model(folder, "llama", intermediate_size=32768),  # 48 MiB.
        enable_sleep_mode=True,
        sleep_preserve_parameter_names=[KEPT],
        kv_cache_memory_bytes=KV_BYTES,
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(engine):
    return engine.generate(PROMPTS, greedy(12))


@pytest.fixture(autouse=True)
def wake_after(engine):
    """Or a test that fails would leave the next one waiting for ever."""
    yield
    engine.llm.wake_up()


def assert_bursts_to(engine, expected):
    recordings = dict(engine.runner.executor.recordings.by_shape)
    assert engine.generate(PROMPTS, greedy(12)) == expected
    assert engine.stats["burst_tokens"] == 22
    assert recordings.items() <= engine.runner.executor.recordings.by_shape.items()


def resident(tensors):
    """The bytes of these tensors that occupy memory, by the kernel's page table."""
    spans = {(s.data_ptr(), s.nbytes()) for s in (t.untyped_storage() for t in tensors)}
    present = 0
    with open("/proc/self/pagemap", "rb", buffering=0) as pages:
        for start, size in spans:
            pages.seek(start // mmap.PAGESIZE * 8)
            entries = np.frombuffer(pages.read(size // mmap.PAGESIZE * 8), np.uint64)
            present += np.count_nonzero(entries >> 62)  # In memory, or in swap.
    return present * mmap.PAGESIZE


def fill_the_cache(engine):
    for cache in engine.runner.kv_caches:
        cache.zero_()
    assert resident(engine.runner.kv_caches) > 0.99 * KV_BYTES


def test_level_1_frees_the_cache_and_keeps_the_weights(engine, expected):
    fill_the_cache(engine)
    before = psutil.Process().memory_info().rss
    engine.llm.sleep(level=1)
    assert before - psutil.Process().memory_info().rss > 0.9 * KV_BYTES
    assert resident(engine.runner.kv_caches) < MIB
    assert engine.llm.wake_up()
    assert_bursts_to(engine, expected)


def test_level_2_frees_the_weights_until_they_are_reloaded(engine, expected):
    weights = dict(engine.runner.model.named_parameters())
    kept = weights.pop(KEPT)
    copy = kept.clone()
    fill_the_cache(engine)
    assert resident(weights.values()) > 39 * MIB
    engine.llm.sleep(level=2)
    assert resident([*weights.values(), *engine.runner.kv_caches]) < MIB
    assert torch.equal(kept, copy)

    assert not engine.llm.wake_up(["weights"])
    engine.llm.collective_rpc("reload_weights")
    assert engine.llm.llm_engine.is_sleeping()
    assert resident(engine.runner.kv_caches) < MIB
    assert engine.llm.wake_up(["kv_cache"])
    assert_bursts_to(engine, expected)


def test_level_2_spares_a_tensor_that_the_engine_only_borrows(engine, expected):
    weight = engine.runner.model.model.layers[1].mlp.down_proj.weight
    own, trainers = weight.data, weight.data.clone()
    weight.data = trainers
    engine.llm.sleep(level=2)
    weight.data = own
    assert torch.equal(trainers, own)
    assert trainers.count_nonzero() == trainers.numel()
    engine.llm.wake_up()
    engine.llm.collective_rpc("reload_weights")
    assert_bursts_to(engine, expected)


def test_the_cache_alone_can_be_released(engine, expected):
    fill_the_cache(engine)
    engine.drain()  # vLLM wants no step left in its queue.
    engine.llm.sleep(level=0)
    engine.llm.release_kv_cache_memory()
    assert resident(engine.runner.kv_caches) < MIB
    assert engine.llm.wake_up(["kv_cache"])
    assert_bursts_to(engine, expected)


@pytest.mark.parametrize("refused", [False, True], ids=["kept", "refused"])
def test_a_request_in_mid_burst_goes_on(engine, refused):
    [whole], front = engine.generate(PROMPTS[:1], greedy(60)), engine.llm.llm_engine
    engine.drain()
    with engine.counting():
        front.add_request("open", {"prompt_token_ids": PROMPTS[0]}, greedy(60))
        for _ in range(3):
            front.step()
    assert 0 < engine.stats["burst_tokens"] < 50
    if refused:
        with pytest.raises(ValueError, match="Invalid pause mode"):
            engine.llm.sleep(level=2, mode="later")
        assert not front.is_sleeping()
    else:
        engine.llm.sleep(level=1, mode="keep")
        engine.llm.wake_up()
    outputs = []
    while front.has_unfinished_requests():
        outputs += front.step()
    assert list(outputs[-1].outputs[0].token_ids) == whole.tokens
    engine.assert_idle()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"sleep_preserve_parameter_names": ["absent.*"]}, "No parameter matches"),
        ({"sleep_mode_backend": "other"}, "sleep mode backend other cannot run"),
        ({"enable_nccl_comm_suspend": True}, "NCCL communicators cannot run"),
    ],
)
def test_what_would_fail_a_sleep_fails_the_start(llama, option, message):
    with pytest.raises(ValueError, match=message):
        Engine(llama, enable_sleep_mode=True, **option)
