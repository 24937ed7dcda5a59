"""The timed mock, on which the host and the device really overlap."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.costs import H100, Costs, Load
from benchmarks.gpu_check.models import save_config
from benchmarks.modelled import check_limits
from tests import mock_gpu


@pytest.mark.gpu
@pytest.mark.mock_gpu
def test_regenerating_with_drafts_by_batch_size_and_then_a_load(tmp_path):
    mock = "-m", "tests.mock_gpu", "--timed", "--home", os.environ[mock_gpu.HOME]
    script = "-m", "tests.cuda.timed_engine", tmp_path
    env = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    env["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    subprocess.run([sys.executable, *mock, sys.executable, *script], env=env, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["stats"]["rounds"] > results["stats"]["bursts"] > 0
    assert results["run"]["tokens"] >= 12 * 32
    assert 0 < results["run"]["idle"] < 1
    assert results["full_queue_seconds"] >= 0.5


@pytest.mark.parametrize(
    ("name", "millions", "kv_bytes"),
    [("Qwen3-0.6B", 596, 114_688), ("Qwen3.5-0.8B", 752, 12_288)],
)
def test_costs_follow_the_published_sizes(tmp_path, name, millions, kv_bytes):
    costs = Costs.of(save_config(name, tmp_path, tiny=False))
    assert costs.weights + costs.head_weights == pytest.approx(1e6 * millions, rel=0.01)
    assert costs.kv_bytes == kv_bytes


def test_a_figure_that_no_card_could_reach_fails_the_benchmark(tmp_path):
    costs = Costs.of(save_config("Qwen3-0.6B", tmp_path, tiny=False))
    run = {"tokens": 1e5, "context": 1e5 * 200}
    honest = costs.forward_seconds(Load(*run.values()), H100)
    check_limits(run | {"seconds": honest}, costs, width=1)
    with pytest.raises(SystemExit, match="an H100 needs"):
        check_limits(run | {"seconds": honest / 2}, costs, width=1)
