"""Refuses a `max_model_len` beyond the loaded model's table of positions.

vLLM derives the two apart, and `VLLM_ALLOW_LONG_MAX_MODEL_LEN` lifts only the first.
Past a table's end, CUDA kernels read other memory and our CPU kernels the last row.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_plugin_zero.hijack import apply_hijack

# What vLLM's models call their learned position embeddings.
_LEARNED = "wpe", "position_embeddings", "embed_positions"


def apply() -> None:
    reason = "refuse positions that the model has no embedding for"
    apply_hijack(
        WorkerWrapperBase, "initialize_from_config", _check, mode="wrap", reason=reason
    )


def _check(original: Callable[..., None], self: WorkerWrapperBase, *args: Any) -> None:
    """By now the model is loaded, and vLLM has fitted `max_model_len` to the memory."""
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
