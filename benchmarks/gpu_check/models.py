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
_TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "head_dim": 16,
}
_ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM", "llama": "LlamaForCausalLM"}


def save_config(name: str, folder: Path, tiny: bool) -> Any:
    shape: dict[str, Any] = dict(zip(_FIELDS, SHAPES[name], strict=True))
    shape["architectures"] = [_ARCHITECTURES[shape["model_type"]]]
    config = AutoConfig.for_model(**shape | (_TINY if tiny else {}))
    config.save_pretrained(folder)
    return config
