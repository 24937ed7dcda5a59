"""Quantised checkpoints: vLLM's loaders read them, and these kernels repack them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.quantization import auto_gptq
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
from vllm.model_executor.layers.quantization.utils import w8a8_utils
from vllm.platforms.interface import PlatformEnum

from vllm_plugin_zero.cpu.kernels.quantized.layout import BLOCK, Packed, pack
from vllm_plugin_zero.cpu.kernels.quantized.linear import packed_linear
from vllm_plugin_zero.cpu.kernels.quantized.rounding import quantize
from vllm_plugin_zero.cpu.quantization.storage import get_packed, put_packed
from vllm_plugin_zero.cpu.refusals import refusal
from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.upstream.layers import drop_cpu_linear_kernels


class _Repacking(LinearKernel):
    """Activations are rounded block by block, whatever the checkpoint says of them."""

    def __init__(self, config: Any, layer_param_names: object = None) -> None:
        self.config = config

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    def repack(self, layer: Any) -> Packed:
        raise NotImplementedError

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = self.repack(layer)
        for name, _ in [*layer.named_parameters(recurse=False, remove_duplicate=False)]:
            if name != "bias":
                setattr(layer, name, None)
        put_packed(layer, "weight", weight)

    def apply_weights(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return packed_linear(x, get_packed(layer), bias)


class GroupedIntKernel(_Repacking):
    """GPTQ, AWQ, W4A16 and W8A16. Codes, scales and zeros are kept exactly."""

    def __init__(
        self,
        config: linear.MPLinearLayerConfig,
        w_q_param_name: str,
        w_s_param_name: str,
        w_zp_param_name: str | None = None,
    ) -> None:
        super().__init__(config)
        if config.group_size > 0 and config.group_size % BLOCK:
            raise refusal(f"quantization in groups of {config.group_size}")
        (depth, _), (whole, _) = config.partition_weight_shape, config.full_weight_shape
        if 0 < config.group_size < whole and depth % config.group_size:
            raise refusal(
                f"quantization in groups of {config.group_size}, of which a layer's "
                f"{depth} inputs on each rank are no multiple,",
                "Choose a --tensor-parallel-size that splits no group.",
            )
        self._names = w_q_param_name, w_s_param_name, w_zp_param_name or ""
        self.w_zp_name = w_zp_param_name  # GPTQ's loader reads it.

    def repack(self, layer: Any) -> Packed:
        depth, columns = self.config.partition_weight_shape
        bits = self.config.weight_type.size_bits
        codes, scales, zeros = (getattr(layer, name, None) for name in self._names)
        return pack(
            _by_column(codes, bits)[:columns, :depth],
            bits,
            _by_column(scales, bits),
            _by_column(zeros, bits)[:columns] if self.config.zero_points else None,
        )


def _by_column(parameter: Any, bits: int) -> torch.Tensor:
    """With the output dimension first, and int32 words split into their codes."""
    x = parameter.data
    if x.dtype == torch.int32:
        x = x.movedim(parameter.packed_dim, -1).flatten().view(torch.uint8)
        if bits == 4:
            x = torch.stack((x & 15, x >> 4), -1)
        x = x.view(parameter.shape[1 - parameter.packed_dim], -1)
        x = x.movedim(-1, parameter.packed_dim)
    return x.movedim(parameter.output_dim, 0)


class Int8Kernel(_Repacking):
    """W8A8. Codes and scales are kept exactly."""

    def repack(self, layer: Any) -> Packed:
        scales = layer.weight_scale.data
        if not self.config.is_channelwise:
            scales = w8a8_utils.convert_to_channelwise(scales, layer.logical_widths)
        return pack(layer.weight.data.view(torch.uint8) ^ 128, 8, scales)


class Fp8Kernel(_Repacking):
    """CPUs do not multiply FP8, so it is rounded again, to our much finer 8 bits."""

    def repack(self, layer: Any) -> Packed:
        weight = layer.weight.data.float()
        if not (block := layer.weight_block_size):
            return quantize(weight.T * layer.weight_scale.data.view(-1, 1), 8)
        scales = getattr(layer, "weight_scale_inv", None)
        scales = (layer.weight_scale if scales is None else scales).data
        scales = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return quantize(weight * scales[: weight.shape[0], : weight.shape[1]], 8)


def _keep_each_scale(
    weight: torch.Tensor, weight_scale: torch.Tensor, logical_widths: list[int]
) -> tuple[torch.Tensor, torch.Tensor]:
    # A checkpoint that fuses the parts itself fills in only the first scale.
    scales = torch.where(weight_scale > 0, weight_scale, weight_scale.max())
    return w8a8_utils.convert_to_channelwise(scales, logical_widths), weight


def _only_plain_experts(
    original: Callable[..., Any], self: Any, layer: Any, prefix: str
) -> Any:
    if not isinstance(layer, RoutedExperts):
        return original(self, layer, prefix)
    cause = None
    try:
        if isinstance(method := original(self, layer, prefix), UnquantizedFusedMoEMethod):
            return method
    except Exception as error:  # Each of vLLM's methods fails in its own way on a CPU.
        cause = error
    feature = f"compressed-tensors quantization of the experts {prefix}"
    raise refusal(feature, "Use a checkpoint that ignores all experts.") from cause


@cache
def install() -> None:
    drop_cpu_linear_kernels()
    for kind, kernel in (
        ("mp", GroupedIntKernel),
        ("int8", Int8Kernel),
        ("fp8", Fp8Kernel),
        ("fp8_block", Fp8Kernel),
    ):
        linear.register_linear_kernel(kernel, PlatformEnum.CPU, kind)
    apply_hijack(
        w8a8_utils,
        "requantize_with_max_scale",
        _keep_each_scale,
        reason="it needs a C++ kernel, and ours takes a scale for each column",
    )
    apply_hijack(
        compressed_tensors.CompressedTensorsConfig,
        "get_quant_method",
        _only_plain_experts,
        mode="wrap",
        reason="the CPU has no kernels for a checkpoint's quantised experts",
    )
    apply_hijack(
        auto_gptq,
        "verify_marlin_supported",
        lambda quant_type, group_size, has_zp=False: None,
        reason="it refuses 8 bits on a CPU, for a kernel that is not ours",
    )
