"""The doctor reads commands as people paste them, and runs none of them."""

import io
import os
import shlex
from unittest.mock import patch

import pytest
from transformers import Qwen3Config

from vllm_plugin_zero.cli import main
from vllm_plugin_zero.cli.pasted import read_command

FLAGS = ["m", "--port", "1", "--speculative-config", '{"method": "ngram"}']
LINES = [
    "VLLM_A=1 vllm serve m",
    "--port 1",
    """--speculative-config '{"method": "ngram"}'""",
]


@pytest.mark.parametrize(
    "text",
    [
        " ".join(LINES),
        " \\\n  ".join(LINES),
        "\ufeff#!/bin/sh\r\n" + " \\ \r\n  ".join(LINES) + "\r\n",
        " \\ ".join(LINES),
        "$ env " + " ".join(LINES) + " > log 2>&1 &",
        "export " + " ".join(LINES).replace(" vllm", "; /opt/bin/vllm") + " | tee log",
    ],
)
def test_each_way_of_writing_it(text):
    with patch("sys.stdin", io.StringIO(text)):
        for arguments in ([text], ["-"]):
            assert read_command(arguments) == (FLAGS, {"VLLM_A": "1"}, [])


def test_what_a_shell_has_split():
    assert read_command(shlex.split(" \\ ".join(LINES))).flags == FLAGS


def test_a_folder_with_a_space_in_its_name(tmp_path):
    (folder := tmp_path / "my model").mkdir()
    assert read_command([str(folder)]).flags == [str(folder)]


def test_variables_that_could_load_code_are_left_out():
    names = ["LD_PRELOAD", "PYTHONPATH", "VLLM_LOGGING_CONFIG_PATH"]
    assert read_command([*(f"{n}=x" for n in names), "m"]) == (["m"], {}, names)


@pytest.fixture
def doctor(tmp_path, capsys):
    """`{model}` is a folder with only config.json, and `{folder}` its parent."""
    config = Qwen3Config(architectures=["Qwen3ForCausalLM"], num_hidden_layers=2)
    config.save_pretrained(model := tmp_path / "model")
    (tmp_path / "a.yaml").write_text(f"model: {model}\nenable-prompt-embeds: true")
    (tmp_path / "b.yaml").write_text("- 1")
    (tmp_path / "c.yaml").write_text("a: [")

    def run(command):
        command = command.format(model=model, folder=tmp_path)
        results = []
        for arguments in (shlex.split(command), [command]):
            with patch.dict(os.environ):
                results.append((main(["doctor", *arguments]), *capsys.readouterr()))
        assert results[0][0] == results[1][0]
        return results[1]

    return run


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        ("VLLM_ZERO_OVERHEAD=1 vllm serve {model}", "burst"),
        ("VLLM_ZERO_OVERHEAD=0 vllm serve {model}", "steps: VLLM_ZERO_OVERHEAD is off"),
        ("VLLM_COMPUTE_NANS_IN_LOGITS=1 vllm serve {model}", "steps: VLLM_COMPUTE_NANS"),
        ("VLLM_PLUGINS=other vllm serve {model}", "steps: VLLM_PLUGINS does not"),
        ("python3 -m vllm.entrypoints.openai.api_server --model {model}", "burst"),
        ("vllm serve --port 1 --model={model}", "burst"),
        ("{model} --reasoning-parser qwen3", "burst"),
        ("--config {folder}/a.yaml", "steps: --enable-prompt-embeds"),
        ("vllm serve --config={folder}/a.yaml", "steps: --enable-prompt-embeds"),
    ],
)
def test_a_verdict(doctor, command, verdict):
    status, out, _ = doctor(command)
    assert status == 0 and f"/model would {verdict}" in out.replace("take stock ", "")


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("pasted", "in_the_shell", "line"),
    [
        ("VLLM_ZERO_OVERHEAD=1", "", "The command sets VLLM_ZERO_OVERHEAD=1."),
        ("", "1", "The command does not set VLLM_ZERO_OVERHEAD=1, but this shell does."),
        ("", "", "Missing."),
    ],
)
def test_whether_it_has_the_switch(doctor, monkeypatch, pasted, in_the_shell, line):
    monkeypatch.setenv("VLLM_ZERO_OVERHEAD", in_the_shell)
    assert f"Switch: {line}" in doctor(pasted + " vllm serve {model}")[1]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("vllm serve --port 1", "names no model"),
        ("vllm chat {model}", "cannot read `vllm chat ...`"),
        ("docker run --gpus all image {model}", "what follows the name of the image"),
        ("kubectl exec pod -- vllm serve {model}", "Paste only vLLM's own part"),
        ("VLLM_ZERO_MAX_ROUNDS=many vllm serve {model}", "VLLM_ZERO_MAX_ROUNDS='many'"),
        ("vllm serve {model} --reasoning-parser qwen", "qwen3"),
        ("vllm serve $MODEL", "write out the value of $MODEL"),
        ("vllm serve '$(touch {folder}/ran)'", "runs no shell"),
        ("vllm serve {model} && touch {folder}/ran", "unrecognized arguments: &&"),
        ("{model} --config {folder}/none.yaml", "none.yaml"),
        ("{model} --config {folder}/b.yaml", "no YAML mapping"),
        ("{model} --config {folder}/c.yaml", "no YAML mapping"),
    ],
)
def test_a_bad_command(doctor, tmp_path, command, cause):
    status, _, error = doctor(command)
    assert status == 2 and cause in error
    assert not (tmp_path / "ran").exists()


def test_an_open_quote():
    with pytest.raises(ValueError, match="No closing quotation"):
        read_command(["vllm serve 'm"])
