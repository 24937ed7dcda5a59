"""Applies Ministral 3's `llama_4_scaling_beta`, which scales queries at late positions.

vLLM's attention layer reads the value only where Mistral's own config format has it. In
transformers' format it is among the `rope_parameters`.
"""

from collections.abc import Callable

from vllm.config import ModelConfig

from vllm_plugin_zero.hijack import apply_hijack

HOOK = "_try_verify_and_update_model_config"


def apply() -> None:
    reason = "put Ministral 3's query scaling where vLLM's attention reads it"
    apply_hijack(ModelConfig, HOOK, _update, mode="wrap", reason=reason)


def _update(original: Callable[..., None], self: ModelConfig) -> None:
    original(self)
    text = self.hf_text_config
    if text.model_type != "ministral3" or getattr(text, "llama_4_scaling", None):
        return
    if beta := text.rope_parameters.get("llama_4_scaling_beta"):
        length = "original_max_position_embeddings"
        text.llama_4_scaling = {"beta": beta, length: text.rope_parameters[length]}
