"""The recurrent layers of hybrid models, on our CPU kernels."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    QwenGatedDeltaNetAttention,
)
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.short_conv import ShortConv
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from vllm_plugin_zero.cpu.kernels.recurrent import (
    DeltaLayer,
    Sequences,
    convolve,
    delta_rule,
)


@dataclass
class RecurrentMetadata:
    """With the names that vLLM's metadata for gated delta layers has."""

    non_spec_query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    non_spec_state_indices_tensor: torch.Tensor


class CpuRecurrentMetadataBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> RecurrentMetadata:
        common, caches = (
            common_attn_metadata,
            self.vllm_config.cache_config.enable_prefix_caching,
        )
        table = mamba_get_block_table_tensor(
            common.block_table_tensor, common.seq_lens, self.kv_cache_spec, caches, 0
        )
        blocks = table[:, 0].contiguous()
        return RecurrentMetadata(common.query_start_loc, common.seq_lens, blocks)


class CpuRecurrentBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_RECURRENT"

    @staticmethod
    def get_builder_cls() -> type[CpuRecurrentMetadataBuilder]:
        return CpuRecurrentMetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


def _states(layer: Any) -> tuple[Sequences, torch.Tensor]:
    """The batch, and the layer's convolution state."""
    metadata, state = get_forward_context().attn_metadata[layer.prefix], layer.kv_cache[0]
    sequences = Sequences(
        metadata.non_spec_query_start_loc,
        metadata.seq_lens,
        metadata.non_spec_state_indices_tensor,
    )
    return sequences, state.transpose(1, 2) if is_conv_state_dim_first() else state


class _OnOurKernels:
    """vLLM's layers need C++ kernels that the wheel lacks, and branch on the host."""

    def get_attn_backend(self) -> type[AttentionBackend]:
        return CpuRecurrentBackend

    def get_cache_checkpoint_alignment(self) -> None:
        """Ours save no state in mid-prefill, so the scheduler must end a chunk there."""


class CpuShortConv(_OnOurKernels, ShortConv):
    def forward(self, hidden_states: torch.Tensor, output: torch.Tensor) -> None:
        before, after, x = self.in_proj(hidden_states)[0].chunk(3, dim=-1)
        (sequences, state), conv = _states(self), self.conv
        mixed = convolve(
            x, conv.weight, conv.bias, state, sequences, False, before, after
        )
        output.copy_(self.out_proj(mixed)[0])


class CpuGatedDelta(_OnOurKernels, QwenGatedDeltaNetAttention):
    def forward_cpu(self, hidden_states: torch.Tensor) -> torch.Tensor:
        qkvz, ba = self.in_proj_qkvz(hidden_states)[0], self.in_proj_ba(hidden_states)[0]
        if self.gqa_interleaved_layout:
            *parts, gate, strength, step = self.fix_query_key_value_ordering(qkvz, ba)
            qkv, gate = torch.cat([part.flatten(1) for part in parts], 1), gate.flatten(1)
            strength, step = strength.contiguous(), step.contiguous()
        else:
            qkv, gate = qkvz.tensor_split([self.conv_dim // self.tp_size], dim=1)
            strength, step = ba.chunk(2, dim=1)
        (sequences, state), conv = _states(self), self.conv1d
        qkv = convolve(qkv, conv.weight, conv.bias, state, sequences, silu=True)
        layer = DeltaLayer(
            log_decay=self.A_log,
            step_bias=self.dt_bias,
            norm_weight=self.norm.weight,
            key_heads=self.num_k_heads // self.tp_size,
            value_heads=self.num_v_heads // self.tp_size,
            key_size=self.head_k_dim,
            value_size=self.head_v_dim,
            gates_by_silu=self.norm.activation != "sigmoid",
        )
        memory, epsilon = self.kv_cache[1], self.norm.eps
        mixed = delta_rule(qkv, gate, strength, step, memory, sequences, layer, epsilon)
        return self.out_proj(mixed)[0]


@cache
def install() -> None:
    ShortConv.register_oot(CpuShortConv)
    QwenGatedDeltaNetAttention.register_oot(CpuGatedDelta)
