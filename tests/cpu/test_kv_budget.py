"""The KV cache's size in a container, whose control group files the tests supply."""

import io
from contextlib import contextmanager
from unittest.mock import patch

import psutil
import pytest
from vllm import EngineArgs
from vllm.utils.cpu_resource_utils import get_cgroup_memory_limit

from tests.cpu.test_sleep import resident
from tests.engines import Engine, greedy
from tests.heads import SET_UPS
from vllm_plugin_zero.cpu.kv_budget import kv_cache_bytes

pytestmark = pytest.mark.cpu
MIB = 1 << 20
REQUEST_BYTES = 64 * MIB


@pytest.fixture(scope="module")
def config(llama):
    arguments = EngineArgs(
        llama, max_model_len=96, block_size=16, max_num_seqs=64, gpu_memory_utilization=1
    )
    return arguments.create_engine_config()


@contextmanager
def container(spare, unused):
    """Its limit is `spare` above this process's memory, and `unused` above its usage."""
    limit, real_open = psutil.Process().memory_info().rss + spare, open
    files = {
        "/sys/fs/cgroup/memory.max": limit,
        "/sys/fs/cgroup/memory.current": limit - unused,
    }

    def opened(path, *args, **kwargs):
        if path in files:
            return io.StringIO(str(files[path]))
        return real_open(path, *args, **kwargs)

    get_cgroup_memory_limit.cache_clear()
    with patch("builtins.open", opened):
        yield
    get_cgroup_memory_limit.cache_clear()


@pytest.mark.parametrize(
    ("spare", "unused", "size"),
    [
        (4096 * MIB, 4096 * MIB, 1024 * MIB),
        (300 * MIB, 300 * MIB, 300 * MIB),
        (900 * MIB, 200 * MIB, 200 * MIB),
        (900 * MIB, 0, REQUEST_BYTES),  # Cached files fill it, and will give way.
        (20 * MIB, 0, 20 * MIB),
    ],
)
def test_the_default_fits_the_container(config, spare, unused, size):
    with container(spare, unused):
        assert kv_cache_bytes(config, REQUEST_BYTES) == pytest.approx(size, abs=4 * MIB)


def test_only_a_size_beyond_the_limit_is_refused(config, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    with container(1100 * MIB, 0):
        assert kv_cache_bytes(config, REQUEST_BYTES) == 1024 * MIB
    with (
        container(512 * MIB, 512 * MIB),
        pytest.raises(ValueError, match=r"1\.0 GiB was asked for, but only 0\.5 GiB"),
    ):
        kv_cache_bytes(config, REQUEST_BYTES)


def test_the_default_holds_a_hybrid_models_states_for_all_drafts(tmp_path):
    target, drafter = SET_UPS["Qwen3.5+mtp"](tmp_path)
    drafter["num_speculative_tokens"] = 5
    limits = {"max_num_seqs": 1, "kv_cache_memory_bytes": None}
    with Engine(target, speculative_config=drafter, **limits) as engine:
        [answer] = engine.generate([[5] * 100], greedy(28))
        assert len(answer.tokens) == 28 and engine.stats["proposed"] > 0


def test_the_cache_takes_memory_only_as_it_fills(llama):
    with Engine(llama, on=False, kv_cache_memory_bytes=1 << 29) as engine:
        engine.generate([[5, 6, 7]], greedy(4))
        assert 0 < resident(engine.runner.kv_caches) < 32 * MIB
