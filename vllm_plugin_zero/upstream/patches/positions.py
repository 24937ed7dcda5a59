"""Mends how vLLM treats a model's late positions."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from vllm.config import ModelConfig
from vllm.transformers_utils.config import iter_rope_parameters
from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_plugin_zero.hijack import Original, patches
from vllm_plugin_zero.log import logger

HOOK = "_try_verify_and_update_model_config"
# What vLLM's models call their learned position embeddings.
_LEARNED = "wpe", "position_embeddings", "embed_positions"


@patches(ModelConfig, HOOK)
def _update(original: Original, self: ModelConfig) -> None:
    """Apply Ministral 3's query scaling, which vLLM reads only in Mistral's format."""
    original(self)
    text = self.hf_text_config
    if text.model_type != "ministral3" or getattr(text, "llama_4_scaling", None):
        return
    if beta := text.rope_parameters.get("llama_4_scaling_beta"):
        length = "original_max_position_embeddings"
        text.llama_4_scaling = {"beta": beta, length: text.rope_parameters[length]}


@patches(ModelConfig, "get_and_verify_max_len")
def _max_len(original: Original, self: ModelConfig, max_model_len: int) -> Any:
    """Admit only the positions that NTK-scaled RoPE has angles for.

    vLLM admits `factor` times as many. A longer table would not do for dynamic NTK: there
    transformers changes every angle with the length, so cached keys could not be shared.
    """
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


@patches(WorkerWrapperBase, "initialize_from_config")
def _check(original: Original, self: WorkerWrapperBase, *args: Any) -> None:
    """Refuse a `max_model_len` beyond the loaded model's table of positions.

    `VLLM_ALLOW_LONG_MAX_MODEL_LEN` allows one, and kernels would then read past the
    table's end. By now vLLM has fitted `max_model_len` to the memory.
    """
    config, model = self.vllm_config.model_config, self.worker.get_model()
    if not config.is_encoder_decoder:  # An encoder has positions of its own.
        for name, rows in _tables(model):
            if rows < config.max_model_len:
                raise ValueError(
                    f"{config.architecture} has only {rows} positions in {name}. "
                    f"Pass --max-model-len {rows} or less, not {config.max_model_len}."
                )
    original(self, *args)


def _tables(model: Any) -> Iterator[tuple[str, int]]:
    """Each with its number of positions. Vision and audio towers are left out."""
    with suppress(NotImplementedError):
        if hasattr(model, "get_language_model"):
            model = model.get_language_model()
        for name, layer in model.named_modules():
            if (angles := getattr(layer, "cos_sin_cache", None)) is not None:
                yield name, len(angles)
            elif name.rpartition(".")[2] in _LEARNED and hasattr(layer, "num_embeddings"):
                yield name, layer.num_embeddings
