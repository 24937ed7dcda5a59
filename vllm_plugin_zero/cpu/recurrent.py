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
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from vllm_plugin_zero.cpu.kernels.recurrent import (
    DeltaLayer,
    Sequences,
    convolve,
    delta_rule,
)


@dataclass
class RecurrentMetadata:
    """With the names that vLLM's metadata for short convolutions has."""

    query_start_loc_d: torch.Tensor
    seq_lens: torch.Tensor
    state_indices_tensor_d: torch.Tensor
    num_accepted_tokens: torch.Tensor | None


class CpuRecurrentMetadataBuilder(GDNAttentionMetadataBuilder):
    """vLLM passes the accepted counts only to builders of its own classes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        AttentionMetadataBuilder.__init__(self, *args, **kwargs)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        num_accepted_tokens: torch.Tensor | None = None,
        num_decode_draft_tokens_cpu: torch.Tensor | None = None,
        fast_build: bool = False,
    ) -> RecurrentMetadata:
        common, config = common_attn_metadata, self.vllm_config
        drafts = config.num_speculative_tokens
        table = mamba_get_block_table_tensor(
            common.block_table_tensor,
            common.seq_lens,
            self.kv_cache_spec,
            config.cache_config.enable_prefix_caching,
            drafts,
        )
        if num_accepted_tokens is not None and num_decode_draft_tokens_cpu is not None:
            # A prefill has -1 drafts.
            num_accepted_tokens = num_accepted_tokens * (num_decode_draft_tokens_cpu >= 0)
        blocks = table[:, : drafts + 1].contiguous()
        return RecurrentMetadata(
            common.query_start_loc, common.seq_lens, blocks, num_accepted_tokens
        )

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> RecurrentMetadata:
        return self.build(0, common_attn_metadata)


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
    blocks, accepted = metadata.state_indices_tensor_d, metadata.num_accepted_tokens
    sequences = Sequences(
        metadata.query_start_loc_d, metadata.seq_lens, blocks, blocks.shape[1], accepted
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
