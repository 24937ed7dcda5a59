"""The doctor and the census, for GPUs that this machine lacks."""

import json
import re

import pytest
from transformers import LlamaConfig

from benchmarks import modelled
from benchmarks.gpu_check.models import save_config, save_drafter
from tests.cli.described import ask
from tests.families.newest import NEWEST
from tests.families.shapes import FAMILIES
from tests.families.test_families import ROWS

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
LLAMA_70B = LlamaConfig(
    architectures=["LlamaForCausalLM"],
    dtype="bfloat16",
    vocab_size=128256,
    hidden_size=8192,
    intermediate_size=28672,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
)
# Flags, the exit status, and the GiB on each GPU. The 70.55e9 weights are 131.4 GiB.
WEIGHTS = [
    ("", 1, "131.4"),
    ("-tp 2", 0, "65.7"),
    ("-pp 2", 0, "at least 64.7"),
    ("-dp 2", 1, "131.4"),
    ("-tp 2 --gpu-memory-utilization 0.8", 1, "65.7"),
    ("-tp 2 --kv-cache-memory-bytes 20G", 1, "65.7"),
    ("--quantization fp8", 0, "67.7"),
    ("--cpu-offload-gb 70", 0, "61.4"),
    ("-O1", 1, "at least 129.5"),
]
CENSUS = "Qwen3ForCausalLM", "Llama4ForCausalLM", "OrionForCausalLM", "Qwen3ForCausalLM"


@pytest.fixture(scope="module")
def on_an_h100(tmp_path_factory):
    """By name: a command's exit status, and what it printed."""
    folder, commands = tmp_path_factory.mktemp("models"), {}
    for name, (model, _, drafter, _) in modelled.SET_UPS.items():
        config = save_config(model, folder / model, tiny=False)
        commands[name] = [str(folder / model), "--skip-tokenizer-init"]
        if drafter:
            speculation = save_drafter(drafter, config, folder / drafter)
            commands[name] += ["--speculative-config", json.dumps(speculation)]
    commands["unused head"] = commands["mtp"][:2]
    for family, save in (FAMILIES | NEWEST).items():
        commands[family] = [save(folder / family), "--dtype", "bfloat16"]
    LLAMA_70B.save_pretrained(folder / "70B")
    for flags, *_ in WEIGHTS:
        commands[f"70B {flags}"] = [str(folder / "70B"), *flags.split()]
    (folder / "x.gguf").write_bytes(b"GGUF\x03\xff")
    commands["GGUF"] = [str(folder / "x.gguf")]
    commands["on disk"] = [*commands["Qwen4Exp"], "--engram-config.disk_offload=true"]
    commands["no graphs"] = [*commands["plain"], "-O1"]
    commands = {name: ["doctor", *words] for name, words in commands.items()}
    commands["census"] = ["census", *CENSUS]
    return dict(zip(commands, ask("H100", [*commands.values()]), strict=True))


@pytest.mark.parametrize(("family", "claim"), [row[:2] for row in ROWS])
def test_each_family_gets_the_verdict_that_its_engine_bears_out(
    on_an_h100, family, claim
):
    status, text = on_an_h100[family]
    assert status == 0
    assert {"burst": "would burst", "stock step": "take stock steps"}[claim] in text
    assert "could not be built" not in text


def test_what_the_doctor_adds(on_an_h100):
    printed = {name: answer[1] for name, answer in on_an_h100.items()}
    assert "With --attention-backend FLASH_ATTN_MLA_SPARSE it" in printed["GLM-5-Next"]
    assert "no test has run with FlashAttention 4" in printed["Gemma 4"]
    assert "more than one GPU" in printed["70B -tp 2"]
    assert "expected" not in printed["plain"]
    assert "stock steps: full CUDA graphs are off" in printed["no graphs"]
    assert "stock steps: n-gram embeddings that the host" in printed["on disk"]
    assert "Not judged, because some stay in host memory" in printed["Qwen4Exp"]
    assert "MTP head" in printed["unused head"]
    assert "MTP head" not in printed["mtp"] + printed["plain"]
    assert "be refused: vLLM cannot read GGUF" in printed["GGUF"]
    assert "vllm-zero bench /" in printed["plain"]


@pytest.mark.parametrize(("flags", "status", "gibibytes"), WEIGHTS)
def test_weights_that_cannot_fit_are_a_refusal(on_an_h100, flags, status, gibibytes):
    found, text = on_an_h100[f"70B {flags}"]
    assert re.search(f"Each GPU needs {gibibytes} GiB", text)
    assert (found, "be refused: its weights cannot fit" in text) == (status, status)


@pytest.mark.parametrize(
    ("card", "name", "verdict"),
    [
        ("L40S", "L40S", "stock steps: attention backend FLASHINFER. With --attention-"),
        ("b200", "B200", "only expected: no test has run with FLASHINFER"),
    ],
)
def test_another_card_gets_another_backend(llama, card, name, verdict):
    command = [
        "doctor",
        llama,
        "--dtype=bfloat16",
        "--kv-cache-dtype=fp8",
        "--hf-overrides.head_dim=128",
    ]
    [(_, printed)] = ask(card, [command])
    assert f"On an NVIDIA {name}" in printed and verdict in printed


def test_the_census(on_an_h100):
    _, text = on_an_h100["census"]
    assert re.search(r"^Llama4\w+ +stock step: attention backend Chunked\w+$", text, re.M)
    assert re.search(r"^Orion\w+ +burst, expected", text, re.M)
    assert "    2 burst\n" in text
