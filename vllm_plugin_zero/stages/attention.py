"""Attention metadata that is built once for a shape and refreshed on the device."""

from collections.abc import Iterator

import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState, prepare_inputs_to_capture
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.utils import AttentionGroup

from vllm_plugin_zero.stages.base import Runner

# Builders whose metadata follows the input buffers. vLLM's own flag for that speaks
# only of a drafter's one-token passes, and subclasses inherit it whatever they add.
_ANY_WIDTH = {
    "CpuMetadataBuilder",
    "FlashAttentionMetadataBuilder",
    "TritonAttentionMetadataBuilder",
}
_ONE_TOKEN = {"FlashInferMetadataBuilder"}
# Of recurrent layers, without speculation. `recurrent_state.py` refreshes their metadata.
_RECURRENT = {
    "CpuRecurrentMetadataBuilder",
    "GDNAttentionMetadataBuilder",
    "ShortConvAttentionMetadataBuilder",
}


def each_group(groups: list[list[AttentionGroup]]) -> Iterator[AttentionGroup]:
    return (group for kv_group in groups for group in kv_group if group.metadata_builders)


def _builder(group: AttentionGroup) -> AttentionMetadataBuilder:
    """Models with images have a second one for those, which decoding never uses."""
    builder = group.get_metadata_builder()
    return getattr(builder, "causal_builder", builder)


def attention_blocker(groups: list[list[AttentionGroup]], drafts: int) -> str | None:
    known = _ANY_WIDTH if drafts else _ANY_WIDTH | _ONE_TOKEN
    for group in each_group(groups):
        builder = _builder(group)
        name = type(builder).__name__
        follows = name in known and builder.supports_draft_decode_metadata_update
        if not follows and (drafts or name not in _RECURRENT):
            return f"attention backend {group.backend.get_name()}"
    return None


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
        self._states[rows, width] = prepare_inputs_to_capture(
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

    def refresh(
        self, live_rows: torch.Tensor, positions: torch.Tensor, width: int
    ) -> AttentionState:
        """Follow the input buffers' new contents. A row of -1 writes no KV."""
        rows = len(live_rows)
        state = self._states[rows, width]
        self._runner.block_tables.compute_slot_mappings(
            live_rows,
            self._buffers.query_start_loc,
            positions,
            rows * width,
            out=self._slot_mappings[:, : rows * width],
        )
        for group in each_group(self._groups):
            if type(builder := _builder(group)).__name__ not in _RECURRENT:
                metadata = state.attn_metadata[group.layer_names[0]]
                builder.update_draft_decode_metadata(metadata)
        return state
