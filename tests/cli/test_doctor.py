import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from vllm_plugin_zero.cli import contract, main

SCHEDULER = "vllm.v1.core.sched.scheduler.Scheduler"


def run(program, *arguments, **env):
    command = [Path(sys.executable).with_name(program), *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def doctor(**env):
    return run("vllm-zero", "doctor", **env)


def test_a_sound_installation():
    result = doctor(VLLM_ZERO_MAX_ROUNDS="8")
    assert result.returncode == 0, result.stdout + result.stderr
    names = len(contract.load())
    for line in (
        "vllm 0.35",
        "VLLM_ZERO_MAX_ROUNDS=8",
        "VLLM_ZERO_BURST_MS is unset",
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


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("flags", "status", "verdict"),
    [
        ("", 0, "would burst: "),
        ("--enable-prompt-embeds", 0, "would take stock steps: prompt embeddings"),
        ("--kv-cache-dtype fp8", 1, "would be refused: the KV cache dtype fp8 cannot"),
    ],
)
def test_what_would_become_of_a_model(llama, capsys, flags, status, verdict):
    with patch.dict(os.environ):
        assert main(["doctor", llama, *flags.split()]) == status
    assert f"{llama} {verdict}" in capsys.readouterr().out


@pytest.mark.cpu
def test_a_refusal_is_one_line_with_the_way_round(llama):
    result = run("vllm", "serve", llama, "--host", "127.0.0.1", "--kv-cache-dtype", "fp8")
    assert result.returncode == 1
    assert "Traceback" not in result.stdout + result.stderr
    assert result.stderr.rstrip().endswith("CPU platform. Leave that option out.")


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
