"""vLLM's attention interface, on our CPU kernels."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout, KVCacheSpec

from vllm_plugin_zero.cpu.kernels.attention import attend, attend_within, write_cache
from vllm_plugin_zero.cpu.refusals import refusal
from vllm_plugin_zero.upstream.layers import image_ranges


@dataclass
class CpuMetadata:
    """The kernels read these straight from vLLM's input buffers."""

    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table_tensor: torch.Tensor
    max_query_len: int
    causal: object
    mm_prefix_range: dict[int, list[tuple[int, int]]] | None


class CpuMetadataBuilder(AttentionMetadataBuilder):
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> CpuMetadata:
        common = common_attn_metadata
        return CpuMetadata(
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.max_query_len,
            common.causal,
            common.mm_req_doc_ranges,
        )

    def update_draft_decode_metadata(self, metadata: CpuMetadata) -> None:
        pass


class CpuAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: object,
    ) -> None:
        if alibi_slopes is not None:
            raise refusal("ALiBi attention")
        for name, value in others.items():
            if value is not None and value is not False:
                raise refusal(f"the attention option {name}")
        self.sinks, self.is_encoder = sinks, attn_type != AttentionType.DECODER
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = scale
        self.window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.soft_cap = logits_soft_cap

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self.is_encoder:
            write_cache(kv_cache, key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: CpuMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # A profiling run, before there is a cache.
            return output.zero_()
        if output_scale is not None or output_block_scale is not None:
            raise refusal("attention with a quantised output")
        if self.is_encoder:
            starts, options = attn_metadata.query_start_loc, (self.window, self.soft_cap)
            attend_within(output, query, key, value, starts, self.scale, *options)
            return output
        if not isinstance(attn_metadata.causal, bool):
            raise refusal("attention that is causal for only some requests")
        attend(
            output,
            query,
            kv_cache,
            attn_metadata.block_table_tensor,
            attn_metadata.query_start_loc,
            attn_metadata.seq_lens,
            self.scale,
            self.window,
            self.soft_cap,
            self.sinks,
            self._visible(layer, attn_metadata),
            attn_metadata.causal,
            attn_metadata.max_query_len,
        )
        return output

    def _visible(self, layer: Any, metadata: CpuMetadata) -> torch.Tensor | None:
        """In some models the tokens of an image also see those after them."""
        images = image_ranges(layer, metadata)
        if metadata.max_query_len == 1 or not images or not any(images.values()):
            return None
        clamps = getattr(layer, "mm_prefix_clamp_sliding_window", False)
        lengths, spans = metadata.query_start_loc.diff().tolist(), []
        for index, count in enumerate(lengths):
            length = int(metadata.seq_lens[index])
            end = torch.arange(length - count, length) + 1
            first = (end - (self.window or length)).clamp(min=0)
            for low, high in images.get(index, ()):
                inside = (low < end) & (end <= high + 1)
                if not clamps:
                    first = torch.where(inside, first.clamp(max=low), first)
                end = torch.where(inside, min(high + 1, length), end)
            spans.append(torch.stack([first, end], 1))
        return torch.cat(spans)


class CpuAttentionBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.bfloat16, torch.float16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[CpuAttention]:
        return CpuAttention

    @staticmethod
    def get_builder_cls() -> type[CpuMetadataBuilder]:
        return CpuMetadataBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)
