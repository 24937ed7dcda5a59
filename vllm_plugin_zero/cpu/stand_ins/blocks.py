"""Stand-ins for staged writes and block tables."""

import numpy as np

from vllm_plugin_zero.cpu.kernels.pointers import Pointer, as_word, at, pointer_to
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel


@replaces_kernel()
def apply_write(
    start: int,
    stop: int,
    output_ptr: Pointer,
    output_stride: Pointer,
    write_indices_ptr: Pointer,
    write_starts_ptr: Pointer,
    write_contents_ptr: Pointer,
    write_cu_lens_ptr: Pointer,
    write_group_ids_ptr: Pointer,
    MULTI_GROUP: int,
) -> None:
    for write in range(start, stop):
        first = write_cu_lens_ptr[write - 1] if write else 0
        source, count = at(write_contents_ptr, first), write_cu_lens_ptr[write] - first
        row, column = write_indices_ptr[write], write_starts_ptr[write]
        if MULTI_GROUP:  # Block tables, given by arrays of addresses and of strides.
            group = np.int64(write_group_ids_ptr[write])
            address = pointer_to(as_word(output_ptr), np.int64)[group]
            stride = pointer_to(as_word(output_stride), np.int64)[group]
            table = at(pointer_to(address, np.int32), row * stride + column)
            for i in range(count):
                table[i] = source[i]
        else:
            for i in range(count):
                output_ptr[row * as_word(output_stride) + column + i] = source[i]


@replaces_kernel()
def gather_block_tables(
    start: int,
    stop: int,
    grid_rows: int,
    batch_idx_to_req_idx: Pointer,
    src_block_table_ptrs: Pointer,
    dst_block_table_ptrs: Pointer,
    block_table_strides: Pointer,
    num_blocks_ptr: Pointer,
    num_blocks_stride: int,
    num_reqs: int,
    num_computed_tokens_ptr: Pointer,
    sliding_window_reach_ptr: Pointer,
    block_sizes_ptr: Pointer,
    MASK_SLIDING_WINDOW: int,
) -> None:
    for group in range(start, stop):
        stride = block_table_strides[group]
        sources = pointer_to(src_block_table_ptrs[group], np.int32)
        gathered = pointer_to(dst_block_table_ptrs[group], np.int32)
        for i in range(num_reqs * stride, grid_rows * stride):
            gathered[i] = 0
        for i in range(num_reqs):
            row, reach = batch_idx_to_req_idx[i], sliding_window_reach_ptr[group]
            out_of_reach = 0
            if MASK_SLIDING_WINDOW and reach > 0:
                behind = num_computed_tokens_ptr[row] - reach
                out_of_reach = behind // block_sizes_ptr[group]
            for j in range(num_blocks_ptr[group * num_blocks_stride + row]):
                block = sources[row * stride + j]
                gathered[i * stride + j] = block if j >= out_of_reach else 0


@replaces_kernel(ignored="dcp_sharded cp_rank CP_SIZE CP_INTERLEAVE")
def compute_slot_mappings(
    start: int,
    stop: int,
    grid_rows: int,
    max_num_tokens: int,
    idx_mapping: Pointer,
    query_start_loc: Pointer,
    pos: Pointer,
    block_table_ptrs: Pointer,
    block_table_strides: Pointer,
    block_sizes: Pointer,
    slot_mapping_enabled: Pointer,
    slot_mappings_ptr: Pointer,
    slot_mappings_stride: int,
    PAD_ID: int,
) -> None:
    """Without context parallelism, which the CPU platform refuses."""
    for group in range(start, stop):
        slots, size = (
            at(slot_mappings_ptr, group * slot_mappings_stride),
            block_sizes[group],
        )
        table = pointer_to(block_table_ptrs[group], np.int32)
        for token in range(max_num_tokens):
            slots[token] = PAD_ID
        for i in range(grid_rows - 1):
            if idx_mapping[i] >= 0 and slot_mapping_enabled[group]:
                blocks = at(table, idx_mapping[i] * block_table_strides[group])
                for token in range(query_start_loc[i], query_start_loc[i + 1]):
                    slots[token] = blocks[pos[token] // size] * size + pos[token] % size
