import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers import LlamaConfig

from tests.cli import forked
from tests.upstream.test_contract import patch_release
from vllm_plugin_zero.cli import main
from vllm_plugin_zero.cli.doctor import Problem, _contract
from vllm_plugin_zero.upstream import contract
from vllm_plugin_zero.upstream.releases import installed_release


@pytest.mark.slow
def test_a_sound_installation():
    """The only test that starts the installed command."""
    command = Path(sys.executable).with_name("vllm-zero"), "doctor", "--verbose"
    env = os.environ | {"VLLM_ZERO_MAX_ROUNDS": "8"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    names = sum(entry.part != "review" for entry in contract.entries())
    for line in (
        f"vllm {installed_release()}",
        "VLLM_ZERO_MAX_ROUNDS=8",
        "VLLM_ZERO_BURST_MS is unset",
        "Platform, because vLLM found",
        f"{names} of {names} match",
        "vllm.entrypoints.llm.LLM.get_mlu_metrics (add)",
    ):
        assert line in result.stdout


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("words", "drafts"),
    [
        ([], "up to 7 drafts from a request's own text."),
        (["VLLM_ZERO_SHARED_DRAFTS=1"], "up to 7 drafts from a request's own text and"),
        (["VLLM_ZERO_STOCK_DRAFTS=1"], "no drafts (VLLM_ZERO_STOCK_DRAFTS)"),
    ],
)
def test_it_says_whether_rounds_would_draft(llama, capsys, words, drafts):
    with patch.dict(os.environ):
        assert main(["doctor", *words, "vllm", "serve", llama]) == 0
    assert f"Drafts: Its rounds would make {drafts}" in capsys.readouterr().out


def test_each_problem_is_named():
    env = {"VLLM_ZERO_MAX_ROUNDS": "many", "VLLM_PLUGINS": "other"}
    status, text = forked.run("vllm-zero", "doctor", **env)
    assert status == 1
    assert "PROBLEM: ValueError: VLLM_ZERO_MAX_ROUNDS='many'" in text
    assert "PROBLEM: VLLM_PLUGINS does not name zero" in text


def test_patches_are_listed_only_on_request():
    status, text = forked.run("vllm-zero", "doctor")
    assert status == 0
    assert "applied; --verbose lists them" in text and "get_mlu_metrics" not in text


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("flags", "status", "verdict"),
    [
        ("", 0, "would burst: "),
        (
            "--port 8001 --enable-auto-tool-choice --tool-call-parser hermes",
            0,
            "would burst",
        ),
        ("--enable-prompt-embeds", 0, "would take stock steps: --enable-prompt-embeds"),
        ("--kv-cache-dtype fp8", 1, "would be refused: the KV cache dtype fp8 cannot"),
    ],
)
def test_what_would_become_of_a_model(llama, capsys, flags, status, verdict):
    with patch.dict(os.environ):
        assert main(["doctor", llama, *flags.split()]) == status
    [line] = (s for s in capsys.readouterr().out.splitlines() if s.startswith("On"))
    assert line.startswith(f"On this machine's CPU, {llama} {verdict}")


@pytest.mark.cpu
def test_a_pasted_command_with_a_config_file(llama, tmp_path, capsys):
    (path := tmp_path / "serve.yaml").write_text("port: 8001\nenable-prompt-embeds: true")
    with patch.dict(os.environ):
        assert main(["doctor", "vllm", "serve", llama, "--config", str(path)]) == 0
        assert "stock steps: --enable-prompt-embeds" in capsys.readouterr().out
        assert main(["doctor", llama, "--tool-call-parsr", "hermes"]) == 2
        assert "Did you mean --tool-call-parser?" in capsys.readouterr().err


@pytest.mark.cpu
def test_gguf_is_named(tmp_path, capsys):
    (path := tmp_path / "Model-Q4_K_M.gguf").write_bytes(b"GGUF\x03\xff")
    for model in (path, tmp_path, "owner/Model-GGUF:Q4_K_M"):
        with patch.dict(os.environ):
            assert main(["doctor", str(model)]) == 1
        assert "would be refused: A GGUF checkpoint cannot run" in capsys.readouterr().out


@pytest.mark.cpu
def test_custom_code_raises_no_prompt(custom_code, capsys):
    with patch.dict(os.environ), patch("builtins.input", return_value="n") as prompt:
        assert main(["doctor", custom_code]) == 2
        assert "trust_remote_code" in capsys.readouterr().err
        assert main(["doctor", custom_code, "--trust-remote-code"]) == 0
    assert not prompt.called
    assert f"bench {custom_code} --trust-remote-code" in capsys.readouterr().out


@pytest.fixture
def huge(tmp_path):
    """The shape of Llama 3.1 405B."""
    shape = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
    shape |= {"num_attention_heads": 128, "num_key_value_heads": 8, "dtype": "bfloat16"}
    LlamaConfig(**shape, architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.cpu
def test_weights_that_cannot_fit(huge, llama, capsys):
    with patch.dict(os.environ):
        assert main(["doctor", huge]) == 1
        assert "Each worker needs at least 749.1 GiB" in capsys.readouterr().out
        assert main(["doctor", llama]) == 0
        assert "Weights: They should fit." in capsys.readouterr().out
        assert main(["doctor", llama, "--gpu-memory-utilization", "1e-9"]) == 1
        assert "be refused: its weights cannot fit" in capsys.readouterr().out


@pytest.mark.cpu
def test_a_refusal_is_one_line_with_the_way_round(llama, tmp_path):
    (gguf := tmp_path / "x.gguf").write_bytes(b"GGUF\x03\xff")
    for words, ending in (
        ([llama, "--kv-cache-dtype", "fp8"], "CPU platform. Leave that option out."),
        ([gguf], "CPU platform. Use a safetensors checkpoint."),
    ):
        status, text = forked.run("vllm", "serve", *words, "--host", "127.0.0.1")
        assert status == 1 and "Traceback" not in text
        assert text.rstrip().endswith(ending)


@pytest.mark.parametrize(
    "ending",
    [
        "Speculator._copy_request_inputs",
        "Speculator._fused_multi_step_decode",
        "topk_topp_triton.reset_buffer_cache",
        "Scheduler._update_after_schedule",
        "Scheduler._preempt_request",
        "StructuredOutputManager._get_constraint_bounds",
        "QwenGatedDeltaNetAttention.__init__",
        "sample.penalties._penalties_kernel",
    ],
)
def test_the_contract_has_the_fragile_names(ending):
    assert any(str(entry).endswith(ending) for entry in contract.entries())


@pytest.mark.parametrize("old", ["def _min_p_kernel", "tl.log"], ids=["gone", "changed"])
def test_a_change_in_vllm_is_reported(tmp_path, old):
    with patch_release(tmp_path, "v1.worker.gpu.sample.min_p", old, f"{old}2"):
        _, problem = _contract()
    assert isinstance(problem, Problem)
    assert problem.endswith("._min_p_kernel has changed, so the CPU refuses any model")
