"""The shapes of published models, to be filled with dummy weights."""

from pathlib import Path
from typing import Any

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
}
# From the published generation_config.json, which `vllm serve` applies.
DEFAULT_SAMPLING = {
    "qwen3": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    "llama": {"temperature": 0.6, "top_p": 0.9},
}
DRAFTS = 3
_TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 8,  # EAGLE-3 reads three distinct layers.
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
_ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM", "llama": "LlamaForCausalLM"}


def save_config(name: str, folder: Path, tiny: bool) -> Any:
    shape: dict[str, Any] = dict(zip(_FIELDS, SHAPES[name], strict=True))
    shape["architectures"] = [_ARCHITECTURES[shape["model_type"]]]
    shape["dtype"] = "bfloat16"
    config = AutoConfig.for_model(**shape | (_TINY if tiny else {}))
    config.save_pretrained(folder)
    return config


def save_eagle3(target: Any, folder: Path) -> dict[str, Any]:
    """An EAGLE-3 head's shape for the `target` config. Returns a speculative config."""
    shape = {field: getattr(target, field) for field in _FIELDS} | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLMEagle3"],
        "num_hidden_layers": 1,
        "tie_word_embeddings": False,
        "draft_vocab_size": min(32000, target.vocab_size // 2),
        "dtype": "bfloat16",
    }
    AutoConfig.for_model(**shape).save_pretrained(folder)
    return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": DRAFTS}
