"""vLLM's layers, on our CPU kernels."""

from functools import cache

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.activation import (
    GELU,
    GeluAndMul,
    GELUTanh,
    NewGELU,
    QuickGELU,
    SiluAndMul,
)
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.conv import Conv2dLayer, Conv3dLayer
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_plugin_zero import hijack
from vllm_plugin_zero.cpu.kernels import pointwise
from vllm_plugin_zero.cpu.kernels.attention import attend_within
from vllm_plugin_zero.cpu.patches import linear
from vllm_plugin_zero.upstream import names


class CpuSiluAndMul(SiluAndMul):
    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        return pointwise.silu_and_mul(x)


class CpuGELU(GELU):
    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        return pointwise.gelu(x)


class CpuNewGELU(NewGELU):
    def __init__(self) -> None:
        CustomOp.__init__(self)  # The parent looks up a C++ kernel.

    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        return pointwise.gelu_tanh(x)


class CpuGELUTanh(GELUTanh):
    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        return pointwise.gelu_tanh(x)


class CpuGeluAndMul(GeluAndMul):
    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        if self.approximate != "tanh":
            return self.forward_native(x)
        return pointwise.gelu_tanh(x, gated=True)


class CpuGemmaRMSNorm(GemmaRMSNorm):
    def forward_cpu(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        out, total = pointwise.rms_norm(
            self.weight, self.variance_epsilon, x, residual, 1.0
        )
        return out if total is None else (out, total)


class CpuEncoderAttention(MMEncoderAttention):
    def forward_cpu(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        *hints: object,
        **more_hints: object,
    ) -> torch.Tensor:
        batch, length = query.shape[:2]
        if key.shape[1] != length:
            return self.forward_native(query, key, value, cu_seqlens)
        if cu_seqlens is None:
            cu_seqlens = torch.arange(batch + 1) * length
        heads = [
            x.reshape(batch * length, -1, self.head_size) for x in (query, key, value)
        ]
        out = torch.empty(heads[0].shape, dtype=query.dtype)
        attend_within(out, heads[0], heads[1], heads[2], cu_seqlens, self.scale)
        return out.view(query.shape)


class CpuQuickGELU(QuickGELU):
    def __init__(self) -> None:
        CustomOp.__init__(self)

    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        return self.forward_native(x)  # Only vision encoders use it.


class CpuConv2d(Conv2dLayer):
    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        with linear.Redirect():  # vLLM embeds an image's patches with `F.linear`.
            return self.forward_native(x)


class CpuConv3d(Conv3dLayer):
    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        with linear.Redirect():
            return self.forward_native(x)


class CpuEmbedding(VocabParallelEmbedding):
    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        if self.tp_size > 1:
            return super().forward(input_)
        if not isinstance(self.quant_method, UnquantizedEmbeddingMethod):
            return self.quant_method.embedding(self, input_)
        return pointwise.embed(input_, self.weight)


def _gelu_tanh_layer() -> torch.nn.Module:
    return GELUTanh()


@cache
def install() -> None:
    SiluAndMul.register_oot(CpuSiluAndMul)
    GELU.register_oot(CpuGELU)
    NewGELU.register_oot(CpuNewGELU)
    GELUTanh.register_oot(CpuGELUTanh)
    GeluAndMul.register_oot(CpuGeluAndMul)
    GemmaRMSNorm.register_oot(CpuGemmaRMSNorm)
    MMEncoderAttention.register_oot(CpuEncoderAttention)
    QuickGELU.register_oot(CpuQuickGELU)
    VocabParallelEmbedding.register_oot(CpuEmbedding)
    Conv2dLayer.register_oot(CpuConv2d)
    Conv3dLayer.register_oot(CpuConv3d)
    hijack.apply_hijack(
        activation,
        names.GELU_TANH_FACTORY,
        _gelu_tanh_layer,
        reason="on x86 it gives torch's layer, which runs on one thread",
    )
    for module in ("custom_ops", "linear", "norm", "rotary"):
        hijack.install(f"cpu.patches.{module}")
