"""Families that only CUDA runs, as a configuration without weights.

vLLM's `dummy` loader fills them, and `sensitive_weights` makes the values matter.
"""

import json
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from benchmarks.common import byte_tokenizer

# A random drafter guesses some of a target's tokens only if few are likely.
LIKELY = slice(7, 9)
_TEXT = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "dtype": "bfloat16",
}
_MLA = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_KDA = {"num_heads": 2, "head_dim": 128, "short_conv_kernel_size": 4}
_KIMI = {
    "model_type": "kimi_linear",
    "linear_attn_config": _KDA | {"kda_layers": [1], "full_attn_layers": [2]},
    "mla_use_nope": True,
    "num_experts": 8,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "first_k_dense_replace": 1,
}
_ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_INDEXER = {"index_topk": 128, "index_n_heads": 32, "index_head_dim": 128}
# Kimi K3 reads this even without images.
_IMAGES = {
    "media_proc_cfg": {
        "merge_kernel_size": 2,
        "temporal_merge_kernel_size": 4,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
}


def _saved(architecture, config):
    def save(folder):
        Path(folder).mkdir(parents=True, exist_ok=True)
        byte_tokenizer().save_pretrained(folder)
        whole = config() if callable(config) else config
        whole = whole | {"architectures": [architecture]}
        Path(folder, "config.json").write_text(json.dumps(whole))
        Path(folder, "preprocessor_config.json").write_text(json.dumps(_IMAGES))
        return str(folder)

    return save


def _published(name, **overrides):
    """transformers' defaults are a published checkpoint's."""
    return lambda: getattr(transformers, name)(**overrides).to_dict()


NEWEST = {
    "Qwen4Exp": _saved(
        "Qwen4ExpForCausalLM",
        _published(
            "Qwen4ExpTextConfig",
            **_TEXT,
            layer_types=["linear_attention", "indexed_attention"],
            num_attention_heads=8,
            num_key_value_heads=1,
            rope_parameters={"rope_theta": 100.0, "partial_rotary_factor": 0.25},
            linear_num_key_heads=1,
            linear_num_value_heads=2,
            num_experts=4,
            num_experts_per_tok=2,
            shared_expert_intermediate_size=128,
            output_gate_type="sigmoid",
            hc_lowrank=32,
            ple_layer_ids=[1],
            heads_per_ngram=2,
            ngram_vocab_size_base=1000,
            split_ngram_parts=1,
            indexer_n_heads=4,
            indexer_kv_heads=1,
            indexer_head_dim=128,
            indexer_budget=2048,
            indexer_compress_ratio=4,
            mtp_num_hidden_layers=1,
        ),
    ),
    "Kimi Linear": _saved("KimiLinearForCausalLM", _TEXT | _MLA | _KIMI),
    "Kimi K3": _saved(
        "KimiK3ForConditionalGeneration",
        {
            "model_type": "kimi_k3",
            "media_placeholder_token_id": 255,
            "vision_config": {"vt_num_hidden_layers": 1},
            "text_config": _TEXT
            | _MLA
            | _KIMI
            | {
                "q_lora_rank": 128,
                "mla_use_output_gate": True,
                "attn_res_block_size": 2,
                "routed_expert_hidden_size": 128,
                "latent_moe_use_norm": True,
                "num_nextn_predict_layers": 1,
            },
        },
    ),
    "GLM-5-Next": _saved(
        "Glm5NextForConditionalGeneration",
        _published(
            "Glm5NextConfig",
            text_config=_TEXT
            | _INDEXER
            | _ROUTER
            | {
                "layer_types": ["linear_attention", "indexed_attention"],
                "mlp_layer_types": ["dense", "sparse"],
                "num_attention_heads": 16,
                "num_key_value_heads": 16,
                "q_lora_rank": 128,
                "linear_num_heads": 2,
                "mhc": True,
                "mla_use_nope": True,
                "indexer_rope_interleave": True,
                "n_routed_experts": 8,
                "num_experts_per_tok": 2,
                "num_nextn_predict_layers": 1,
            },
            vision_config={"depth": 1, "out_hidden_size": 128},
        ),
    ),
    "DeepSeek-V3.2": _saved(
        "DeepseekV32ForCausalLM",
        _published(
            "DeepseekV32Config",
            **_TEXT | _MLA | _INDEXER,
            q_lora_rank=128,
            first_k_dense_replace=1,
            n_routed_experts=8,
            num_experts_per_tok=2,
            **_ROUTER,
            n_group=1,
            topk_group=1,
            num_nextn_predict_layers=1,
        ),
    ),
    "Muse Spark": _saved(
        "MuseSparkForConditionalGeneration",
        _published(
            "MuseSparkConfig",
            text_config=_TEXT
            | {
                "num_attention_heads": 8,
                "num_key_value_heads": 1,
                "sliding_window": 20,
                "moe_hidden_size": 128,
                "num_local_experts": 8,
                "num_experts_per_tok": 2,
                "num_shared_experts": 0,
            },
            vision_config={"num_hidden_layers": 1},
            audio_config={"out_hidden_size": 128},
        ),
    ),
}

# On an H100, vLLM's first choice for a head size of 512 plans on the host.
FLAGS = {"GLM-5-Next": {"attention_backend": "FLASH_ATTN_MLA_SPARSE"}}
# Muse Spark's drafter is a checkpoint of its own.
save_muse_drafter = _saved(
    "MuseSparkDSparkModel",
    _TEXT
    | {
        "model_type": "muse_spark_dspark",
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "moe": {"is_enabled": False},
        "target_layer_ids": [0, 1],
        "target_hidden_size": 128,
        "mask_token_id": 255,
        "markov_rank": 32,
        "enable_confidence_head": False,
    },
)


@contextmanager
def sensitive_weights():
    """The loader's own values are so small that no token depends on its context."""
    load, seeds = DummyModelLoader.load_weights, count()

    def randomise(loader, model, config):
        load(loader, model, config)
        for name, weight in model.named_parameters():
            if weight.is_floating_point():
                weight.data.copy_(_values(name, weight.shape, next(seeds)))

    with patch.object(DummyModelLoader, "load_weights", randomise):
        yield


def _values(name, shape, seed):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(shape, generator=generator, device="cpu")
    if name.endswith("A_log"):  # So that a wrong state is not forgotten at once.
        return values * 0.1 - 4
    if len(shape) < 2:
        return values * 0.2 + ("norm" in name and "bias" not in name)
    if "head" in name and shape[0] == _TEXT["vocab_size"]:
        likely = values[LIKELY][:1] * torch.tensor([[1], [-1]], device="cpu")
        values = values * 0.01
        values[LIKELY] = likely
    return values if "embed_tokens" in name else values / shape[-1] ** 0.5
