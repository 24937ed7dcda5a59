"""Attention metadata that is built once for a shape and refreshed on the device."""

from collections.abc import Iterator
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState, prepare_inputs_to_capture
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.utils import AttentionGroup

from vllm_plugin_zero.stages.core.lineage import step_class
from vllm_plugin_zero.stages.core.parts import EngineParts
from vllm_plugin_zero.upstream.attention import (
    rebuild_mla_decode,
    taking_as_decodes,
    widen_scratch,
)

Groups = list[list[AttentionGroup]]  # By KV cache group.
_PLAIN = (
    *("CpuMetadataBuilder", "FlashAttentionMetadataBuilder"),
    *("FlashInferMetadataBuilder", "TritonAttentionMetadataBuilder"),
)
_SPARSE = "FlashAttnMLASparseMetadataBuilder", "FlashInferMLASparseTRTLLMMetadataBuilder"
_MLA = [f"{name}MLAMetadataBuilder" for name in ("FlashInfer", "Tokenspeed", "Triton")]
# Builders whose `update_draft_decode_metadata` works for any number of tokens a row,
# although vLLM promises it only for one.
REFRESHED = *_PLAIN, *_SPARSE
# Builders whose metadata for decoding holds only views of the input buffers.
VIEWS = *_MLA, "CutlassMLAMetadataBuilder"
# Builders that plan their tiles on the device, from the lengths.
REPLANNED = "FlashAttnMLAMetadataBuilder", "FlashMLAMetadataBuilder"
# Builders whose whole `build` is recorded, since for decoding it reads only the batch's
# shape on the host. Their `update_draft_decode_metadata` serves only a drafter's passes.
REBUILT = (
    "DeepseekV32IndexerMetadataBuilder",
    "KimiK3IndexerMetadataBuilder",
    "KpoolTailMetadataBuilder",
    "FlashMLASparseMetadataBuilder",
)
SERVED = *REFRESHED, *VIEWS, *REPLANNED, *REBUILT
# Builders that decode several tokens a row, although vLLM was told of no speculation.
WIDENED = *_PLAIN, *_MLA, *REPLANNED


def each_group(groups: Groups) -> Iterator[AttentionGroup]:
    return (group for kv_group in groups for group in kv_group if group.metadata_builders)


def decoding_builder(group: AttentionGroup) -> AttentionMetadataBuilder:
    """A model with images may have a second builder, which decoding never uses."""
    builder = group.get_metadata_builder()
    return getattr(builder, "causal_builder", builder)


def fresh(state: AttentionState) -> AttentionState:
    """New metadata objects around the same tensors, for one pass to use.

    A backend may cache a kernel's result on its metadata. The next pass with that object
    would skip the kernel, and so would the recording of that pass.
    """
    copies = {id(each): each for each in state.attn_metadata.values()}
    copies = {key: _copied(each) for key, each in copies.items()}
    by_layer = {layer: copies[id(each)] for layer, each in state.attn_metadata.items()}
    return state._replace(attn_metadata=by_layer)


def _copied(metadata: Any) -> Any:
    twin = copy(metadata)
    for field in fields(twin) if is_dataclass(twin) else ():
        if is_dataclass(part := getattr(twin, field.name, None)):
            object.__setattr__(twin, field.name, _copied(part))  # Some are frozen.
    return twin


def map_block_tables(
    tables: BlockTables, groups: Groups, rows: int | None = None
) -> None:
    """Redo the tables of backends that split KV blocks into smaller ones."""
    for group in each_group(groups):
        if group.kernel_block_size is not None:
            table = tables.input_block_tables[group.kv_cache_group_id]
            group.map_to_kernel_block_table(table[:rows])


class StaticAttention:
    """One model's metadata, for batches of so many rows with `width` tokens each."""

    def __init__(
        self, engine: EngineParts, buffers: InputBuffers, groups: Groups
    ) -> None:
        self._engine, self._buffers, self._groups = engine, buffers, groups
        self.states: dict[tuple[int, int], AttentionState] = {}
        self._scratch: dict[Any, torch.Tensor] = {}

    def plan(self, rows: int, width: int, slots: torch.Tensor | None = None) -> None:
        """Build metadata as for a full CUDA graph. Overwrites the input buffers."""
        engine = self._engine
        if (rows, width) in self.states:
            return
        builders = map(decoding_builder, each_group(self._groups))
        with taking_as_decodes(builders if engine.own_drafts else (), width):
            state = prepare_inputs_to_capture(
                rows,
                rows * width,
                engine.model_state,
                self._buffers,
                engine.block_tables,
                self._groups,
                engine.kv_cache_config,
                full_cudagraph=True,
                max_query_len=width,
                slot_mappings_buffer=slots,
            )
        self.keep(rows, width, state)

    def keep(self, rows: int, width: int, state: AttentionState) -> None:
        for each in state.attn_metadata.values():
            # Metadata that counts prefills but plans nothing for them does no harm.
            if getattr(each, "num_prefills", 0) and getattr(each, "prefill", True):
                raise RuntimeError(f"{type(each).__name__} takes drafts for a prefill")
            if self._engine.own_drafts and width > 1:
                widen_scratch(each, self._engine.most_drafts + 1, self._scratch)
        self.states[rows, width] = state

    def refresh(self, live_rows: torch.Tensor, width: int) -> AttentionState:
        """Follow the input buffers' positions and lengths. A row of -1 writes no KV."""
        tables, buffers = self._engine.block_tables, self._buffers
        slots = tables.slot_mappings[:, : (tokens := len(live_rows) * width)]
        tables.compute_slot_mappings(
            live_rows, buffers.query_start_loc, buffers.positions, tokens, out=slots
        )
        return self.follow(len(live_rows), width)

    def follow(self, rows: int, width: int) -> AttentionState:
        """As `refresh`, once the slots are mapped."""
        state = fresh(self.states[rows, width])
        for group in each_group(self._groups):
            builder, layer = decoding_builder(group), group.layer_names[0]
            name = step_class(type(builder)).__name__
            if name in REBUILT:
                batch = self._batch(group, state.slot_mappings[layer], rows, width)
                metadata = group.build_metadata_for_cudagraph_capture(batch)
                state.attn_metadata.update(dict.fromkeys(group.layer_names, metadata))
            elif name in REPLANNED:
                rebuild_mla_decode(builder, state.attn_metadata[layer], width)
            elif builder.supports_draft_decode_metadata_update:
                builder.update_draft_decode_metadata(state.attn_metadata[layer])
        return state

    def _batch(
        self, group: AttentionGroup, slots: torch.Tensor, rows: int, width: int
    ) -> CommonAttentionMetadata:
        """A builder's input, whose host values hold for every round."""
        buffers, most = self._buffers, self._engine.config.model_config.max_model_len
        table = self._engine.block_tables.input_block_tables[group.kv_cache_group_id]
        starts = torch.arange(rows + 1, dtype=torch.int32, device="cpu") * width
        return CommonAttentionMetadata(
            query_start_loc=buffers.query_start_loc[: rows + 1],
            query_start_loc_cpu=starts,
            seq_lens=buffers.seq_lens[:rows],
            seq_lens_cpu_upper_bound=starts.new_full((rows,), most),
            max_seq_len=most,
            num_reqs=rows,
            num_actual_tokens=rows * width,
            max_query_len=width,
            block_table_tensor=table[:rows],
            slot_mapping=slots,
            positions=buffers.positions[: rows * width],
            is_prefilling=starts.new_zeros(rows, dtype=torch.bool),
        )
