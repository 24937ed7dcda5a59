"""The doctor and the census, for GPUs that this machine lacks."""

import json
import re
from pathlib import Path

import pytest
from transformers import AutoConfig, LlamaConfig, Qwen3MoeConfig

from benchmarks import modelled
from benchmarks.gpu_check.models import save_config, save_drafter
from tests.cli.described import ask
from tests.cli.test_doctor import run
from tests.families.newest import NEWEST
from tests.families.shapes import FAMILIES
from tests.families.test_families import ROWS
from vllm_plugin_zero.cli import estimate
from vllm_plugin_zero.cli.costs import H100, Costs

pytestmark = [pytest.mark.slow, pytest.mark.cpu]
BENCHMARKS = (Path(__file__).parents[2] / "docs" / "benchmarks.md").read_text()


def saved(folder, config, architecture):
    config.architectures, config.dtype = [architecture], "bfloat16"
    config.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def on_an_h100(tmp_path_factory):
    """By name: what the doctor printed, and the shape that it found."""
    folder, commands = tmp_path_factory.mktemp("models"), {}
    for name, (model, drafter, _) in modelled.SET_UPS.items():
        config = save_config(model, folder / model, tiny=False)
        commands[name] = [str(folder / model), "--skip-tokenizer-init"]
        if drafter:
            speculation = save_drafter(drafter, config, folder / drafter)
            commands[name] += ["--speculative-config", json.dumps(speculation)]
    commands["unused head"] = commands["mtp"][:2]
    for family, save in (FAMILIES | NEWEST).items():
        commands[family] = [save(folder / family), "--dtype", "bfloat16"]
    shape = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
    huge = LlamaConfig(**shape, num_attention_heads=128, num_key_value_heads=8)
    commands["405B"] = [saved(folder / "405B", huge, "LlamaForCausalLM")]
    commands["405B, split"] = [*commands["405B"], "-tp", "8", "--quantization", "fp8"]
    commands["on disk"] = [*commands["Qwen4Exp"], "--engram-config.disk_offload=true"]
    commands["no graphs"] = [*commands["plain"], "-O1"]
    commands["experts"] = [saved(folder / "moe", Qwen3MoeConfig(), "Qwen3MoeForCausalLM")]
    answers = dict(zip(commands, ask("H100", [*commands.values()]), strict=True))
    for name, (text, shape) in answers.items():
        if shape:
            costs, *counts, drafter = shape
            shape = estimate.Shape(Costs(*costs), *counts, drafter and Costs(*drafter))
        answers[name] = text, shape, commands[name][0]
    return answers


@pytest.mark.parametrize(("family", "claim"), [row[:2] for row in ROWS])
def test_each_family_gets_the_verdict_that_its_engine_bears_out(
    on_an_h100, family, claim
):
    text = on_an_h100[family][0]
    assert {"burst": "would burst", "stock step": "take stock steps"}[claim] in text
    assert "could not be built" not in text


def test_what_the_doctor_adds(on_an_h100):
    printed = {name: answer[0] for name, answer in on_an_h100.items()}
    assert "With --attention-backend FLASH_ATTN_MLA_SPARSE it" in printed["GLM-5-Next"]
    assert "no test has run with FlashAttention 4" in printed["Gemma 4"]
    assert "more than one GPU" in printed["405B, split"]
    assert "expected" not in printed["plain"]
    assert "stock steps: full CUDA graphs are off" in printed["no graphs"]
    assert "stock steps: n-gram embeddings that the host" in printed["on disk"]
    assert "cannot fit" in printed["405B"] and "cannot fit" not in printed["405B, split"]
    assert "MTP head" in printed["unused head"]
    assert "MTP head" not in printed["mtp"] + printed["plain"]
    assert "Estimate, not a measurement" in printed["plain"]
    assert "gain likely" in printed["plain"]
    assert "gain likely" not in printed["405B, split"]


@pytest.mark.parametrize("name", ["plain", "mtp"])
def test_the_estimate_has_the_benchmarks_costs(on_an_h100, name):
    _, shape, folder = on_an_h100[name]
    charged = Costs.of(AutoConfig.from_pretrained(folder))
    # The benchmark charges for states in float32, and the doctor reads the cache's type.
    assert charged.state_bytes / 2 <= shape.costs.state_bytes <= charged.state_bytes
    found = shape.costs._replace(state_bytes=charged.state_bytes)
    assert [*found] == pytest.approx([*charged], rel=0.01)


def test_a_step_reads_only_the_chosen_experts(on_an_h100):
    costs = on_an_h100["experts"][1].costs
    assert (costs.chosen_share, costs.expert_weights) == (
        8 / 128,
        24 * 128 * 3 * 2048 * 768,
    )
    assert on_an_h100["405B, split"][1].costs.weight_bytes < 1.1


def test_the_estimate_is_on_the_right_side_for_every_modelled_load(on_an_h100):
    rows = re.findall(
        r"^\|[^|]*\|[^|]+\| ([\d,]+), [\d,]+ → \*\*([\d,]+)", BENCHMARKS, re.M
    )
    order = "plain, 20/s", "plain, 120/s", "JSON, 60/s", "EAGLE-3, 60/s"
    order += "hybrid with MTP, 60/s", "offline"
    loads = {
        label: (on_an_h100[name][1], traffic)
        for name, set_up in modelled.SET_UPS.items()
        for label, traffic in set_up.loads.items()
    }
    runs = [(host, label) for host in modelled.HOSTS for label in order]
    wrong = []
    for (host, label), times in zip(runs, rows, strict=True):
        shape, traffic = loads[label]
        batch = 1024  # vLLM's limit, which an offline batch reaches.
        for _ in range(50 if traffic.rate else 0):  # Little's law, at the card's pace.
            steps = 160 / (1 + shape.drafts / 2)
            batch = traffic.rate * steps * estimate.device_seconds(shape, batch, H100)
        stock, ours = (int(time.replace(",", "")) for time in times)
        gains = estimate.gain(shape, batch, H100, host), stock / ours
        if len({gain >= estimate.WORTH_IT for gain in gains}) > 1:
            wrong.append((host, label, gains))
    assert wrong == []


@pytest.mark.parametrize(
    ("card", "name", "verdict"),
    [
        ("L40S", "L40S", "stock steps: attention backend FLASHINFER. With --attention-"),
        ("b200", "B200", "only expected: no test has run with FLASHINFER"),
    ],
)
def test_another_card_gets_another_backend(llama, card, name, verdict):
    command = [
        llama,
        "--dtype=bfloat16",
        "--kv-cache-dtype=fp8",
        "--hf-overrides.head_dim=128",
    ]
    [(printed, _)] = ask(card, [command])
    assert f"On an NVIDIA {name}" in printed and verdict in printed


def test_the_census():
    names = "Qwen3ForCausalLM", "Llama4ForCausalLM", "OrionForCausalLM"
    result = run("vllm-zero", "census", "--device", "H200", *names, names[0])
    assert re.search(
        r"^Llama4\w+ +stock step: attention backend Chunked\w+$", result.stdout, re.M
    )
    assert re.search(r"^Orion\w+ +burst, expected", result.stdout, re.M)
    assert "    2 burst\n" in result.stdout, result
