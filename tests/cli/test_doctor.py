import os
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_plugin_zero.cli import contract

SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"


def doctor(**env):
    command = [Path(sys.executable).with_name("vllm-zero"), "doctor"]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_a_sound_installation():
    result = doctor(VLLM_ZERO_MAX_ROUNDS="8")
    assert result.returncode == 0, result.stdout + result.stderr
    names = len(contract.load())
    for line in (
        "vllm 0.35",
        "VLLM_ZERO_MAX_ROUNDS=8",
        "Platform, because vLLM found",
        f"{names} of {names} match",
        "applied: vllm.entrypoints.llm.LLM.get_mlu_metrics (add)",
    ):
        assert line in result.stdout


def test_each_problem_is_named():
    result = doctor(VLLM_ZERO_MAX_ROUNDS="many", VLLM_PLUGINS="other")
    assert result.returncode == 1
    assert "PROBLEM: ValueError: VLLM_ZERO_MAX_ROUNDS='many'" in result.stdout
    assert "PROBLEM: VLLM_PLUGINS does not name zero" in result.stdout


def test_the_contract_names_all_that_the_source_uses():
    assert {*contract.used_names(), *contract.replaced_names()} == contract.load().keys()


@pytest.mark.parametrize(
    "ending",
    [
        "Speculator._prefill",
        "Speculator._copy_request_inputs",
        "topk_topp_triton._TRITON_BUFFER_CACHE",
        "Worker._make_model_runner",
        "GPUModelRunner.capture_model",
        "vllm.platforms.cuda.CudaPlatform",
        "Request.num_output_placeholders",
        "Request.num_stale_output_tokens",
        "StructuredOutputManager._get_constraint_bounds",
        "sample.penalties._penalties_kernel",
    ],
)
def test_it_has_the_fragile_names(ending):
    assert any(name.endswith(ending) for name in contract.load())


@pytest.mark.parametrize(
    ("name", "parameters", "complaint"),
    [
        ("vllm.v1.gone.Thing", "", "is missing"),
        (f"{SCHEDULER}.gone", "", "is missing"),
        (f"{SCHEDULER}.add_request", "(self)", "takes (self, request), not (self)"),
        ("vllm.platforms.cuda.Gone", "", "is missing"),
        ("vllm.v1.worker.gpu.sample.min_p.apply_min_p", "source 0", "has changed"),
    ],
)
def test_a_change_in_vllm_is_reported(name, parameters, complaint):
    [line] = contract.mismatches({name: parameters, f"{SCHEDULER}.running": ""})
    assert line.startswith(f"{name} {complaint}")
