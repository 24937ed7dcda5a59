"""vLLM's layers, on our CPU kernels."""

from functools import cache

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import NewGELU, QuickGELU, SiluAndMul
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_plugin_zero.cpu.kernels import pointwise
from vllm_plugin_zero.cpu.patches import linear, norm, rotary


class CpuSiluAndMul(SiluAndMul):
    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        return pointwise.silu_and_mul(x)


class CpuNewGELU(NewGELU):
    def __init__(self) -> None:
        CustomOp.__init__(self)  # The parent looks up a C++ kernel.

    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        return pointwise.gelu_tanh(x)


class CpuQuickGELU(QuickGELU):
    def __init__(self) -> None:
        CustomOp.__init__(self)

    def forward_cpu(self, x: torch.Tensor) -> torch.Tensor:
        return self.forward_native(x)  # Only vision encoders use it.


class CpuEmbedding(VocabParallelEmbedding):
    def forward(self, input_: torch.Tensor) -> torch.Tensor:
        if self.tp_size > 1:
            return super().forward(input_)
        return pointwise.embed(input_, self.weight)


@cache
def install() -> None:
    SiluAndMul.register_oot(CpuSiluAndMul)
    NewGELU.register_oot(CpuNewGELU)
    QuickGELU.register_oot(CpuQuickGELU)
    VocabParallelEmbedding.register_oot(CpuEmbedding)
    linear.apply()
    norm.apply()
    rotary.apply()
