import os

import numba
import pytest

from vllm_plugin_zero.cpu.kernels import cores

V1 = "3:memory:/x\n2:cpu,cpuacct:/pod"


def v1(quota):
    return {"cpu/pod/cpu.cfs_quota_us": quota, "cpu/pod/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000\n"}, 8),
        ("0::/", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/", {"cpu.max": "20000 100000\n"}, 1),
        ("0::/", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/a/b", {"a/cpu.max": "300 100", "a/b/cpu.max": "500 100"}, 3),
        (V1, v1("400000\n"), 4),
        (V1, v1("-1\n"), 8),
    ],
)
def test_threads_fit_affinity_and_quota(
    tmp_path, monkeypatch, membership, files, threads
):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert cores.thread_count() == threads


def test_the_users_figure_stands(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "77")
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 77)
    assert cores.thread_count() == 77
