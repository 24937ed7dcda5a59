"""The shapes of published models, to be filled with dummy weights."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig

_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "tie_word_embeddings",
)
SHAPES = {
    "Qwen3-0.6B": ("qwen3", 151936, 1024, 3072, 28, 16, 8, 128, True),
    "Llama-3.2-1B": ("llama", 128256, 2048, 8192, 16, 32, 8, 64, True),
    "Llama-3.1-8B": ("llama", 128256, 4096, 14336, 32, 32, 8, 128, False),
    "Qwen3.5-0.8B": ("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2, 256, True),
}
# The GPU check leaves these out.
_FURTHER_SHAPES = {
    "Qwen3.5-4B": ("qwen3_5_text", 248320, 2560, 9216, 32, 16, 4, 256, True),
}
_FURTHER_FIELDS = {
    "Llama-3.1-8B": {"max_position_embeddings": 131072},
    "Qwen3.5-0.8B": {"linear_num_value_heads": 16, "mtp_num_hidden_layers": 1},
    "Qwen3.5-4B": {"linear_num_value_heads": 32, "mtp_num_hidden_layers": 1},
}
# From the published generation_config.json, which `vllm serve` applies.
DEFAULT_SAMPLING = {
    "qwen3": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    "qwen3_5_text": {"temperature": 1.0, "top_k": 20},
    "llama": {"temperature": 0.6, "top_p": 0.9},
}
DRAFTS = 3
NGRAM = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 4}
_TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,  # EAGLE-3 reads three distinct layers.
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_ARCHITECTURES = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "llama": "LlamaForCausalLM",
}


def save_config(name: str, folder: Path, tiny: bool) -> Any:
    values = (SHAPES | _FURTHER_SHAPES)[name]
    shape: dict[str, Any] = dict(zip(_FIELDS, values, strict=True))
    shape["architectures"] = [_ARCHITECTURES[shape["model_type"]]]
    shape |= {"dtype": "bfloat16"} | _FURTHER_FIELDS.get(name, {})
    config = AutoConfig.for_model(**shape | (_TINY if tiny else {}))
    config.save_pretrained(folder)
    return config


def save_adapter(config: Any, folder: Path) -> str:
    """Of rank 16 and all zeros, for each layer's queries."""
    rank, queries = 16, config.num_attention_heads * config.head_dim
    sizes = {"A": (rank, config.hidden_size), "B": (queries, rank)}
    name = "base_model.model.model.layers.{}.self_attn.q_proj.lora_{}.weight"
    weights = {
        name.format(layer, part): torch.zeros(size)
        for layer in range(config.num_hidden_layers)
        for part, size in sizes.items()
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return str(folder)


def state_bytes(config: Any) -> int:
    """A request's recurrent state in float32, with a copy for each draft."""
    if not (layers := getattr(config, "layer_types", []).count("linear_attention")):
        return 0
    head = config.linear_key_head_dim * config.linear_value_head_dim
    return 4 * (DRAFTS + 1) * layers * config.linear_num_value_heads * head


def save_drafter(method: str, target: Any, folder: Path) -> dict[str, Any]:
    """A drafter's shape for the `target` config. Returns a speculative config."""
    config = {"method": method, "num_speculative_tokens": DRAFTS}
    if method in ("ngram", "mtp"):  # An MTP head is part of its target.
        return (NGRAM if method == "ngram" else {}) | config
    shape = {field: getattr(target, field) for field in _FIELDS} | {"dtype": "bfloat16"}
    if method == "eagle3":
        shape |= {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLMEagle3"],
            "num_hidden_layers": 1,
            "tie_word_embeddings": False,
            "draft_vocab_size": min(32000, target.vocab_size // 2),
        }
    else:
        read = [*range(1, target.num_hidden_layers - 1)]
        shape |= {
            "architectures": ["DFlashDraftModel"],
            "num_hidden_layers": 5,
            "dflash_config": {
                "mask_token_id": target.vocab_size - 1,
                "target_layer_ids": read[:: len(read) // 5][:5],
            },
        }
    AutoConfig.for_model(**shape).save_pretrained(folder)
    return config | {"model": str(folder)}
