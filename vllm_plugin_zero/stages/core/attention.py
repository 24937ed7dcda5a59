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

# Builders whose `update_draft_decode_metadata` works for any number of tokens a row,
# although vLLM promises it only for one.
REFRESHED = (
    "CpuMetadataBuilder",
    "FlashAttentionMetadataBuilder",
    "FlashInferMetadataBuilder",
    "TritonAttentionMetadataBuilder",
    "FlashAttnMLASparseMetadataBuilder",
    "FlashInferMLASparseTRTLLMMetadataBuilder",
)
# Builders whose metadata for decoding holds only views of the input buffers.
VIEWS = (
    "CutlassMLAMetadataBuilder",
    "FlashInferMLAMetadataBuilder",
    "TokenspeedMLAMetadataBuilder",
    "TritonMLAMetadataBuilder",
)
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
# Builders that decode several tokens a row, although vLLM was told of no speculation.
WIDENED = (
    "CpuMetadataBuilder",
    "FlashAttentionMetadataBuilder",
    "FlashInferMetadataBuilder",
    "TritonAttentionMetadataBuilder",
    "FlashInferMLAMetadataBuilder",
    "TokenspeedMLAMetadataBuilder",
    "TritonMLAMetadataBuilder",
    *REPLANNED,
)


def each_group(groups: list[list[AttentionGroup]]) -> Iterator[AttentionGroup]:
    return (group for kv_group in groups for group in kv_group if group.metadata_builders)


def decoding_builder(group: AttentionGroup) -> AttentionMetadataBuilder:
    """A model with images may have a second builder, which decoding never uses."""
    builder = group.get_metadata_builder()
    return getattr(builder, "causal_builder", builder)


def only_decodes(state: AttentionState) -> AttentionState:
    """Refuse a backend that treats a row of drafts as a prefill, planned on the host."""
    for metadata in state.attn_metadata.values():
        # Metadata that counts prefills but plans nothing for them does no harm.
        if getattr(metadata, "num_prefills", 0) and getattr(metadata, "prefill", True):
            raise RuntimeError(f"{type(metadata).__name__} takes drafts for a prefill")
    return state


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


def update_metadata(
    engine: EngineParts,
    buffers: InputBuffers,
    groups: list[list[AttentionGroup]],
    state: AttentionState,
    rows: int,
    width: int,
) -> None:
    """Follow the sequence lengths in the input buffers."""
    for group in each_group(groups):
        builder, layer = decoding_builder(group), group.layer_names[0]
        name = step_class(type(builder)).__name__
        if name in REBUILT:
            table = engine.block_tables.input_block_tables[group.kv_cache_group_id][:rows]
            longest = engine.config.model_config.max_model_len
            slots = state.slot_mappings[layer]
            batch = _decoding_batch(buffers, table, slots, width, longest)
            metadata = group.build_metadata_for_cudagraph_capture(batch)
            state.attn_metadata.update(dict.fromkeys(group.layer_names, metadata))
        elif name in REPLANNED:
            rebuild_mla_decode(builder, state.attn_metadata[layer], width)
        elif builder.supports_draft_decode_metadata_update:
            builder.update_draft_decode_metadata(state.attn_metadata[layer])


def _decoding_batch(
    buffers: InputBuffers, table: torch.Tensor, slots: torch.Tensor, width: int, most: int
) -> CommonAttentionMetadata:
    """A builder's input, whose host values hold for every round up to `most` tokens."""
    rows = len(table)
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
        block_table_tensor=table,
        slot_mapping=slots,
        positions=buffers.positions[: rows * width],
        is_prefilling=starts.new_zeros(rows, dtype=torch.bool),
    )


def map_block_tables(
    tables: BlockTables, groups: list[list[AttentionGroup]], rows: int | None = None
) -> None:
    """Redo the tables of backends that split KV blocks into smaller ones."""
    for group in each_group(groups):
        if group.kernel_block_size is not None:
            table = tables.input_block_tables[group.kv_cache_group_id]
            group.map_to_kernel_block_table(table[:rows])


class StaticAttention:
    """The metadata of one kind of pass over a batch with `width` tokens a row."""

    def __init__(
        self,
        engine: EngineParts,
        buffers: InputBuffers,
        groups: list[list[AttentionGroup]],
        slot_mappings: torch.Tensor | None = None,
    ) -> None:
        self._engine, self._buffers, self._groups = engine, buffers, groups
        shared = engine.block_tables.slot_mappings
        self._slot_mappings = shared if slot_mappings is None else slot_mappings
        self._states: dict[tuple[int, int], AttentionState] = {}
        self._scratch: dict[Any, torch.Tensor] = {}

    def plan(self, rows: int, width: int) -> None:
        """Build metadata as for a full CUDA graph. Overwrites the input buffers."""
        engine = self._engine
        if (rows, width) in self._states:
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
                slot_mappings_buffer=self._slot_mappings,
            )
        if engine.own_drafts and width > 1:
            for metadata in state.attn_metadata.values():
                widen_scratch(metadata, engine.most_drafts + 1, self._scratch)
        self._states[rows, width] = only_decodes(state)

    def refresh(
        self, live_rows: torch.Tensor, positions: torch.Tensor, width: int
    ) -> AttentionState:
        """Follow the input buffers' new contents. A row of -1 writes no KV."""
        rows = len(live_rows)
        state = fresh(self._states[rows, width])
        self._engine.block_tables.compute_slot_mappings(
            live_rows,
            self._buffers.query_start_loc,
            positions,
            rows * width,
            out=self._slot_mappings[:, : rows * width],
        )
        update_metadata(self._engine, self._buffers, self._groups, state, rows, width)
        return state
