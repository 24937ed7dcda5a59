"""A checkpoint with FP8 weights and stored scales for an FP8 KV cache."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import mock_gpu, models
from tests.cuda.engines import (
    PROMPTS,
    UNCOMPILED,
    assert_bursts_equal_stock_steps,
    cuda_engine,
)
from tests.engines import greedy, slow
from tests.families.scenes import check_blocks_neighbours_and_prefixes

pytestmark = pytest.mark.gpu
# Far from 1, at which a scale that is lost would go unnoticed.
SCALES = {"k_scale": 2**-6, "v_scale": 2**-4}


def save_fp8(folder):
    shape = {"head_dim": 128, "intermediate_size": 128, "initializer_range": 0.1}
    model = models.save_model(folder, "qwen3", **shape)
    weights = load_file(path := Path(model, "model.safetensors"))
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale"] = scale
        if name.endswith("k_proj.weight"):
            layer = name.removesuffix("k_proj.weight")
            weights |= {layer + kind: torch.tensor(s) for kind, s in SCALES.items()}
    quantised = Path(folder, "fp8")
    models.byte_tokenizer().save_pretrained(quantised)
    save_file(weights, quantised / path.name)
    config = json.loads(Path(model, "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
    }
    (quantised / "config.json").write_text(json.dumps(config))
    return model, str(quantised)


@pytest.mark.parametrize(
    ("backend", "drafts"),
    [("FLASH_ATTN", 0), slow("FLASH_ATTN", 2), slow("TRITON_ATTN", 0)],
)
def test_weights_and_cache_also_after_sleep(tmp_path, backend, drafts):
    if torch.cuda.get_device_capability()[0] != 9 and backend == "FLASH_ATTN":
        pytest.skip("FlashAttention reads an FP8 cache on Hopper")
    exact, model = save_fp8(tmp_path)
    options = {"kv_cache_dtype": "fp8", "attention_backend": backend}
    if mock_gpu.is_active():  # It lacks FlashAttention 4, which vLLM prefers for FP8.
        options["attention_config"] = {"flash_attn_version": 3}
    if drafts:
        options["speculative_config"] = {
            "method": "ngram",
            "num_speculative_tokens": drafts,
        }
    with cuda_engine(model, enable_sleep_mode=True, **UNCOMPILED | options) as engine:
        layer = engine.runner.model.model.layers[0].self_attn
        assert layer.qkv_proj.weight.dtype == torch.float8_e4m3fn
        assert engine.runner.kv_caches[0].itemsize == 1
        before = assert_bursts_equal_stock_steps(engine, greedy(10))
        for prompt, answer in zip(PROMPTS, before, strict=True):
            assert max(models.transformers_gaps(exact, prompt, answer.tokens)) < 0.5
        check_blocks_neighbours_and_prefixes(engine)
        for level in (1, 2):
            engine.llm.sleep(level)
            engine.llm.wake_up()
            if level == 2:
                engine.llm.collective_rpc("reload_weights")
            assert layer.attn._k_scale.item() == SCALES["k_scale"]
            assert assert_bursts_equal_stock_steps(engine, greedy(10)) == before
