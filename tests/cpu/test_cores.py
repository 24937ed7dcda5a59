import os
from unittest.mock import patch

import numba
import pytest
import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.team import team, thread_count


def test_threads_fit_the_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {3})
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    assert thread_count() == 1


def test_the_users_figure_stands(monkeypatch):
    monkeypatch.setenv("NUMBA_NUM_THREADS", "77")
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 77)
    assert thread_count() == 77


@kernel
def _note_tasks(start, stop, sizes, visits):
    sizes[start] = stop - start
    for item in range(start, stop):
        visits[item] += 1


@pytest.mark.parametrize("items", [16, 25, 1000])
def test_a_long_kernels_tasks_taper_and_cover_each_item_once(items):
    sizes, visits = torch.zeros(2, items, dtype=torch.int64)
    with patch.object(team(), "size", 2):
        _note_tasks[items, 1 << 30](sizes, visits)
    assert visits.unique().tolist() == [1]
    first, *_, last = sizes[sizes > 0].tolist()
    assert first >= 3 * last
