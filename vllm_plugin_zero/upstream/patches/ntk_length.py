"""Keeps a model with NTK-scaled RoPE within `max_position_embeddings`.

vLLM admits `factor` times as many positions, but builds angles only for that many.
A longer table would not do for dynamic NTK: past that length transformers changes every
position's angles with the sequence's length, so cached keys could not be shared.
"""

from collections.abc import Callable

from vllm.config import ModelConfig
from vllm.transformers_utils.config import iter_rope_parameters

from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.log import logger


def apply() -> None:
    reason = "admit only the positions that NTK-scaled RoPE has angles for"
    apply_hijack(
        ModelConfig, "get_and_verify_max_len", _max_len, mode="wrap", reason=reason
    )


def _max_len(original: Callable[..., int], self: ModelConfig, max_model_len: int) -> int:
    length, text = original(self, max_model_len), self.hf_text_config
    kinds = {rope.get("rope_type") for rope in iter_rope_parameters(text)}
    # vLLM sizes Nomic's table by `max_model_len`.
    if kinds.isdisjoint(("dynamic", "ntk")) or self.architecture == "NomicBertModel":
        return length
    built = getattr(text, "max_position_embeddings", length)
    if length <= built:
        return length
    cause = f"vLLM builds NTK-scaled RoPE for only {built} positions of this model"
    if max_model_len not in (None, -1):
        raise ValueError(f"{cause}. Pass --max-model-len {built} or less, not {length}.")
    logger.warning("%s, so max_model_len is %d instead of %d.", cause, built, length)
    return built
