"""Quantises each layer as soon as it is loaded, so no 16-bit model is ever in memory."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config, get_current_vllm_config_or_none
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import (
    LinearBase,
    ReplicatedLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader.reload.layerwise import (
    get_layerwise_info,
    initialize_online_processing,
)

from vllm_plugin_zero.cpu.experts import CpuExperts
from vllm_plugin_zero.cpu.kernels.experts import Projection
from vllm_plugin_zero.cpu.kernels.quantized.linear import packed_embed, packed_linear
from vllm_plugin_zero.cpu.kernels.quantized.rounding import quantize
from vllm_plugin_zero.cpu.quantization.schemes import AT_LOAD
from vllm_plugin_zero.cpu.quantization.storage import get_packed, put_packed
from vllm_plugin_zero.cpu.refusals import refusal
from vllm_plugin_zero.hijack import apply_hijack

_ENCODER = re.compile("vision|visual|audio|projector|connector")
# These give their large embeddings no `quant_config`, but use them only through the
# layer's method. Another such model may read the table directly, so it keeps 16 bits.
_UNOFFERED = "gpt_oss", "qwen3_5_text", "qwen3_5_moe_text"


def install() -> None:
    reason = "some models do not offer their embeddings for quantising"
    apply_hijack(VocabParallelEmbedding, "__init__", _offer, mode="wrap", reason=reason)


def _offer(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    call = inspect.signature(original).bind(*args, **kwargs)
    config = get_current_vllm_config_or_none()
    if (
        config is not None
        and (model := config.model_config) is not None
        and model.quantization in AT_LOAD
        and model.hf_text_config.model_type in _UNOFFERED
    ):
        call.arguments["quant_config"] = config.quant_config
    original(*call.args, **call.kwargs)


def refuse_direct_loads(model: Any) -> None:
    """`load_weights` would update some layers, and fail at the first packed layer."""

    def checked(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # `reload_weights` first gives the layers their original shapes, without memory.
        if not any(weight.is_meta for weight in model.parameters()):
            feature = "load_weights on a model that was quantised at load"
            raise refusal(feature, 'Use collective_rpc("reload_weights", ...).')
        return load(*args, **kwargs)

    reason = "refuse a direct load into packed layers"
    apply_hijack(model, "load_weights", checked, mode="wrap", reason=reason)


def method_for(
    layer: torch.nn.Module, prefix: str, bits: int
) -> QuantizeMethodBase | None:
    if isinstance(layer, RoutedExperts):
        return PackedExperts(layer.moe_config, bits)
    if isinstance(layer, VocabParallelEmbedding):
        # The LM head's error goes straight into the logits, so it always gets 8 bits.
        config = get_current_vllm_config().model_config
        tied = getattr(config.hf_text_config, "tie_word_embeddings", False)
        return PackedEmbedding(8 if tied or isinstance(layer, ParallelLMHead) else bits)
    if not isinstance(layer, LinearBase):
        return None
    # Routers and encoders are sensitive, and a small part of what decoding reads.
    if isinstance(layer, ReplicatedLinear) or _ENCODER.search(prefix):
        return UnquantizedLinearMethod()
    return PackedLinear(bits)


def _quantize_in_place(layer: Any, name: str, bits: int) -> None:
    """vLLM asks twice: when the layer is loaded, and when the model is."""
    if (weight := getattr(layer, name)).is_floating_point():
        info, config = get_layerwise_info(layer), get_current_vllm_config_or_none()
        dummy = config is not None and config.load_config.load_format == "dummy"
        if info.can_load() and not info.load_numel and not dummy:
            feature = f"Quantizing a {type(layer).__name__} that no weight loader fills"
            raise refusal(feature, "Leave --quantization out.")
        put_packed(layer, name, quantize(weight.data, bits))


class PackedLinear(OnlineLinearBase):
    def __init__(self, bits: int) -> None:
        super().__init__()
        self.bits = bits

    def process_weights_after_loading(self, layer: Any) -> None:
        _quantize_in_place(layer, "weight", self.bits)

    def apply(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return packed_linear(x, get_packed(layer), bias)


class PackedEmbedding(PackedLinear):
    """An embedding, an LM head, or one table that is both."""

    _tied_to: Any = None

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        layer.quant_config = None  # vLLM's loader reads it, and only an LM head has one.

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        self._tied_to, layer.weight = embed_tokens, embed_tokens.weight
        get_layerwise_info(layer).reset()  # No checkpoint has weights for this layer.
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        if isinstance(getattr(self._tied_to, "quant_method", None), PackedEmbedding):
            self._tied_to.quant_method.process_weights_after_loading(self._tied_to)
            put_packed(layer, "weight", get_packed(self._tied_to))
        else:
            super().process_weights_after_loading(layer)

    def embedding(self, layer: Any, ids: torch.Tensor) -> torch.Tensor:
        return packed_embed(ids, get_packed(layer), layer.params_dtype)

    def apply(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        # Rounding logits to bfloat16 would add more error than 8-bit weights do.
        return packed_linear(x, get_packed(layer), bias, torch.float32)


class PackedExperts(CpuExperts):
    uses_meta_device = True

    def __init__(self, moe: Any, bits: int) -> None:
        super().__init__(moe)
        self.bits = bits

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        # This model copies into its experts directly, so they must exist beforehand.
        direct = get_current_vllm_config().model_config.hf_config.model_type == "gpt_oss"
        with torch.device("cpu" if direct else "meta"):
            super().create_weights(layer, *args, **kwargs)
        if not direct:
            initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        for name in ("w13_weight", "w2_weight"):
            _quantize_in_place(layer, name, self.bits)

    def projection(self, layer: Any, name: str) -> Projection:
        return get_packed(layer, f"{name}_weight"), super().projection(layer, name)[1]
