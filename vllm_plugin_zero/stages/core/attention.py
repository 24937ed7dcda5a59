"""Attention metadata that is built once for a shape and refreshed on the device."""

from collections.abc import Iterator
from copy import copy
from dataclasses import is_dataclass
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState, prepare_inputs_to_capture
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.utils import AttentionGroup

from vllm_plugin_zero.stages.core.base import Runner
from vllm_plugin_zero.upstream.attention import rebuild_mla_decode

# The builders whose metadata can follow the input buffers, by exact name: a subclass may
# add anything. These have a method for it, and a flag that says whether it applies.
_UPDATED = {
    "CpuMetadataBuilder",
    "FlashAttentionMetadataBuilder",
    "FlashInferMetadataBuilder",
    "TritonAttentionMetadataBuilder",
}
# Builders whose metadata for decoding holds only views of the input buffers.
_VIEWS = {
    "CutlassMLAMetadataBuilder",
    "FlashInferMLAMetadataBuilder",
    "TokenspeedMLAMetadataBuilder",
    "TritonMLAMetadataBuilder",
}
# Builders that plan their tiles on the device, from the lengths.
_REBUILT = {"FlashAttnMLAMetadataBuilder", "FlashMLAMetadataBuilder"}
# `recurrent_state.py` refreshes these.
_RECURRENT = {
    "CpuRecurrentMetadataBuilder",
    "GDNAttentionMetadataBuilder",
    "Mamba2AttentionMetadataBuilder",
    "ShortConvAttentionMetadataBuilder",
}


def each_group(groups: list[list[AttentionGroup]]) -> Iterator[AttentionGroup]:
    return (group for kv_group in groups for group in kv_group if group.metadata_builders)


def _builder(group: AttentionGroup) -> AttentionMetadataBuilder:
    """Models with images have a second one for those, which decoding never uses."""
    builder = group.get_metadata_builder()
    return getattr(builder, "causal_builder", builder)


def attention_blocker(groups: list[list[AttentionGroup]]) -> str | None:
    for group in each_group(groups):
        name = type(builder := _builder(group)).__name__
        updated = name in _UPDATED and builder.supports_draft_decode_metadata_update
        if not updated and name not in _VIEWS | _REBUILT | _RECURRENT:
            return f"attention backend {group.backend.get_name()}"
    return None


def only_decodes(state: AttentionState) -> AttentionState:
    """Some backends take several tokens for a prefill, which they plan on the host."""
    for metadata in state.attn_metadata.values():
        if getattr(metadata, "num_prefills", 0):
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
    parts = vars(twin)
    parts |= {name: _copied(part) for name, part in parts.items() if is_dataclass(part)}
    return twin


def update_metadata(
    groups: list[list[AttentionGroup]], state: AttentionState, width: int
) -> None:
    """Follow the sequence lengths in the input buffers."""
    for group in each_group(groups):
        builder, metadata = _builder(group), state.attn_metadata[group.layer_names[0]]
        if (name := type(builder).__name__) in _UPDATED:
            builder.update_draft_decode_metadata(metadata)
        elif name in _REBUILT:
            rebuild_mla_decode(builder, metadata, width)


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
        runner: Runner,
        buffers: InputBuffers,
        groups: list[list[AttentionGroup]],
        slot_mappings: torch.Tensor | None = None,
    ) -> None:
        self._runner, self._buffers, self._groups = runner, buffers, groups
        shared = runner.block_tables.slot_mappings
        self._slot_mappings = shared if slot_mappings is None else slot_mappings
        self._states: dict[tuple[int, int], AttentionState] = {}

    def plan(self, rows: int, width: int) -> None:
        """Build metadata as for a full CUDA graph. Overwrites the input buffers."""
        runner = self._runner
        if (rows, width) in self._states:
            return
        state = prepare_inputs_to_capture(
            rows,
            rows * width,
            runner.model_state,
            self._buffers,
            runner.block_tables,
            self._groups,
            runner.kv_cache_config,
            full_cudagraph=True,
            max_query_len=width,
            slot_mappings_buffer=self._slot_mappings,
        )
        self._states[rows, width] = only_decodes(state)

    def refresh(
        self, live_rows: torch.Tensor, positions: torch.Tensor, width: int
    ) -> AttentionState:
        """Follow the input buffers' new contents. A row of -1 writes no KV."""
        rows = len(live_rows)
        state = fresh(self._states[rows, width])
        self._runner.block_tables.compute_slot_mappings(
            live_rows,
            self._buffers.query_start_loc,
            positions,
            rows * width,
            out=self._slot_mappings[:, : rows * width],
        )
        update_metadata(self._groups, state, width)
        return state
