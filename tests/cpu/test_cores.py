import os

import numba

from vllm_plugin_zero.cpu.kernels.team import thread_count


def test_threads_fit_the_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3})
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert thread_count() == 1


def test_the_users_figure_stands(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "77")
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 77)
    assert thread_count() == 77
