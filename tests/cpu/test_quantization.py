"""Quantised models on the CPU, against transformers with float weights."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from vllm.distributed import destroy_model_parallel

from tests.cpu.checkpoints import save_compressed, save_fp8, save_grouped
from tests.engines import Engine, greedy
from tests.families.shapes import FAMILIES
from tests.forks import serve
from tests.models import random_prompts, save_model
from vllm_plugin_zero.cli.verdict import judge

pytestmark = pytest.mark.cpu
PROMPTS = random_prompts([3, 21, 9])
# Smaller weights than usual, which do not magnify each rounding.
GENTLE = {"initializer_range": 0.05}
_GROUPS = {"strategy": "group", "group_size": 32}
_TOKENS = {"strategy": "token", "dynamic": True}
_FP8 = {"type": "float", "num_bits": 8}


def compressed(weights, activations=None):
    return partial(save_compressed, weights=weights, activations=activations)


CHECKPOINTS = {
    "W4A16": compressed({"num_bits": 4, **_GROUPS}),
    "W4A16, asymmetric": compressed({"num_bits": 4, "symmetric": False, **_GROUPS}),
    "W8A16": compressed({"num_bits": 8, "strategy": "channel"}),
    "W8A8": compressed({"num_bits": 8, "strategy": "channel"}, _TOKENS),
    "FP8": compressed(_FP8 | {"strategy": "channel"}, _FP8 | _TOKENS),
    "FP8, blocks": compressed(
        _FP8 | {"strategy": "block", "block_structure": [32, 32]},
        _FP8 | _GROUPS | {"dynamic": True},
    ),
    "FP8, vLLM's format": save_fp8,
    "GPTQ, 4 bits": partial(save_grouped, method="gptq", bits=4),
    "GPTQ, 8 bits": partial(save_grouped, method="gptq", bits=8),
    "AWQ": partial(save_grouped, method="awq", bits=4),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return save_model(
        folder, "llama", intermediate_size=128, attention_bias=True, **GENTLE
    )


def error_in_bursts(engine, reference):
    """Of the logits, relative to their spread. Bursts must also equal stock steps."""
    with engine.stock_steps():
        expected = engine.generate(PROMPTS, greedy(20))
    outputs = engine.outputs(PROMPTS, greedy(20, logprobs=20))
    assert engine.stats["burst_tokens"] >= 3 * 18
    model, errors = transformers.AutoModelForCausalLM.from_pretrained(reference), []
    for prompt, output, answer in zip(PROMPTS, outputs, expected, strict=True):
        assert list(output.outputs[0].token_ids) == answer.tokens
        logits = model(torch.tensor([prompt + answer.tokens])).logits[0].detach()
        exact = logits[len(prompt) - 1 : -1].log_softmax(-1)
        for row, ours in zip(exact, output.outputs[0].logprobs, strict=True):
            errors += [(v.logprob - row[t]) / row.std() for t, v in ours.items()]
    return float(torch.tensor(errors).square().mean().sqrt())


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_what_its_dequantised_weights_give(base, tmp_path, name):
    packed, twin = CHECKPOINTS[name](base, tmp_path)
    with Engine(packed, dtype="float16", skip_tokenizer_init=True) as engine:
        assert error_in_bursts(engine, twin) < 0.015
        layer = engine.runner.get_model().model.layers[0].mlp.down_proj
        assert sum(p.nbytes for p in layer.parameters()) < 1.2 * 64 * 128


def changed(folder, **fields):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    config["quantization_config"] |= fields
    path.write_text(json.dumps(config))
    return folder


def test_quantised_attention_beside_experts_that_are_ignored(tmp_path):
    base = FAMILIES["Qwen3-MoE"](tmp_path / "base", **GENTLE)
    packed, twin = CHECKPOINTS["W4A16"](base, tmp_path)  # Experts are no `Linear` there.
    options = {"dtype": "float16", "skip_tokenizer_init": True}
    ignore = ["lm_head", "re:.*mlp.gate$", "re:.*shared_experts.*"]
    found = judge([changed(packed, ignore=ignore)])
    assert found.outcome == "refused" and "quantization of experts" in found.reason

    destroy_model_parallel()  # The groups of a dense engine have none for experts.
    with pytest.raises(ValueError, match=r"the experts model\.layers\.1\.\S+ cannot run"):
        Engine(changed(packed, ignore=[*ignore, "re:.*0.mlp.experts.*"]), **options)
    with Engine(changed(packed, ignore=[*ignore, "re:.*mlp.*"]), **options) as engine:
        assert error_in_bursts(engine, twin) < 0.015
        attention = engine.runner.get_model().model.layers[0].self_attn
        assert not attention.qkv_proj.weight.is_floating_point()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "bits", "options"),
    [
        ("Llama", 4, {}),
        ("Llama", 8, {"tie_word_embeddings": True, "vocab_size": 259}),
        ("Qwen2", 8, {}),
        ("GPT-2", 8, {}),
        ("Qwen3-MoE", 4, {}),
        ("gpt-oss", 8, {}),
        ("Qwen3.5", 8, {"tie_word_embeddings": True}),
    ],
)
def test_quantising_at_load(tmp_path, family, bits, options):
    model = FAMILIES[family](tmp_path, **GENTLE | options)
    destroy_model_parallel()  # The groups of a dense engine have none for experts.
    sizes = {"max_model_len": 256, "kv_cache_memory_bytes": 1 << 25}
    with Engine(model, quantization=f"zero_int{bits}", **sizes) as engine:
        assert error_in_bursts(engine, model) < {4: 0.25, 8: 0.08}[bits]
        weights = dict(engine.runner.get_model().named_parameters())
    floats = [n for n, w in weights.items() if w.is_floating_point() and w.numel() > 2048]
    # A wide layer has that many scales, one for each of its columns.
    floats = [name for name in floats if not name.endswith("_column_scale")]
    assert floats == ["transformer.wpe.weight"] * (family == "GPT-2")  # Its positions.


def test_speculation_sleep_and_reloading(base):
    speculation = {"method": "draft_model", "model": base, "num_speculative_tokens": 3}
    with Engine(base, quantization="zero_int8") as plain:
        expected = plain.generate(PROMPTS, greedy(30))
        zeros = [(k, 0 * w) for k, w in load_file(f"{base}/model.safetensors").items()]
        with pytest.raises(ValueError, match=r"load_weights .* Use .*reload_weights"):
            plain.runner.get_model().load_weights(zeros)
        assert plain.generate(PROMPTS, greedy(30)) == expected
        plain.llm.sleep(level=2)
        plain.llm.wake_up(["weights"])
        plain.llm.collective_rpc("reload_weights")
        plain.llm.wake_up(["kv_cache"])
        assert plain.generate(PROMPTS, greedy(30)) == expected
        assert plain.stats["burst_tokens"] >= 3 * 28
    with (
        Engine(base, quantization="zero_int8", speculative_config=speculation) as engine,
        engine.bursts_of(4, 3),
    ):
        assert engine.generate(PROMPTS, greedy(30)) == expected
        assert engine.stats["accepted"] > 30


@pytest.mark.slow
def test_tensor_parallelism(base, tmp_path):
    """Each rank rounds its own shard, so a near-tie may fall otherwise than on one."""
    flags = "--quantization zero_int8 --dtype float32 --tensor-parallel-size 2"
    with serve(
        base, tmp_path, *flags.split(), "--gpu-memory-utilization", "0.2"
    ) as server:
        answers = server.greedy(PROMPTS, 12)
        assert server.stats()["burst_tokens"] > 0
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        shortfalls = logits.amax(-1) - logits[range(12), answer]
        assert shortfalls.max() < 0.1 * logits.std()


@pytest.mark.slow
def test_a_group_that_two_ranks_would_share_is_refused(tmp_path):
    shape = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 384}
    base = save_model(tmp_path / "base", "llama", **shape)
    model, _ = save_grouped(base, tmp_path, "awq", 4, group=128)
    flags = "--dtype float16 --tensor-parallel-size 2 --gpu-memory-utilization 0.2"
    # From 0.36 on, vLLM's own check of AWQ comes first.
    named = "groups of 128, of which a layer's 192 inputs|not aligned with the quantized"
    with (
        pytest.raises(RuntimeError, match=named),
        serve(model, tmp_path, *flags.split(), "--skip-tokenizer-init"),
    ):
        pass


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_bits": 3}, "int3 weights and 16-bit activations"),
        ({"type": "float"}, "float4 weights and 16-bit activations"),
    ],
)
def test_other_schemes_are_refused_by_name(base, tmp_path, change, named):
    path = Path(CHECKPOINTS["W4A16"](base, tmp_path)[0], "config.json")
    config = json.loads(path.read_text())
    [group] = config["quantization_config"]["config_groups"].values()
    group["weights"] |= change
    path.write_text(json.dumps(config))
    outcome, reason, *_ = judge([str(path.parent)])
    assert outcome == "refused"
    assert named in reason
