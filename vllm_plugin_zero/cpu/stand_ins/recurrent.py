"""Stand-ins for the kernels that keep a hybrid model's states, without speculation."""

import numpy as np

from vllm_plugin_zero.cpu.kernels.pointers import Pointer, pointer_to
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel


@replaces_kernel
def find_columns(
    start: int,
    stop: int,
    idx_mapping_ptr: Pointer,
    state_idx_ptr: Pointer,
    num_computed_tokens_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    src_col_ptr: Pointer,
    num_reqs: int,
    MAMBA_BLOCK_SIZE: int,
) -> None:
    for i in range(num_reqs):
        row = idx_mapping_ptr[i]
        if row >= 0:
            scheduled = query_start_loc_ptr[i + 1] - query_start_loc_ptr[i]
            src_col_ptr[row] = state_idx_ptr[row]
            last = num_computed_tokens_ptr[row] + scheduled - 1
            state_idx_ptr[row] = last // MAMBA_BLOCK_SIZE


@replaces_kernel
def copy_states(
    start: int,
    stop: int,
    grid_columns: int,
    mamba_state_idx_ptr: Pointer,
    src_col_ptr: Pointer,
    block_table_ptrs_ptr: Pointer,
    block_table_stride_req: int,
    state_base_addrs_ptr: Pointer,
    state_block_strides_ptr: Pointer,
    state_elem_sizes_ptr: Pointer,
    state_inner_sizes_ptr: Pointer,
    state_conv_widths_ptr: Pointer,
    state_group_indices_ptr: Pointer,
    state_dim_row_count_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    CONV_STATE_DIM_FIRST: int,
) -> None:
    for i in range(start, stop):
        row = idx_mapping_ptr[i]
        if (
            row < 0
            or src_col_ptr[row] < 0
            or src_col_ptr[row] == mamba_state_idx_ptr[row]
        ):
            continue
        for state in range(grid_columns):
            table = pointer_to(
                block_table_ptrs_ptr[state_group_indices_ptr[state]], np.int32
            )
            old = table[row * block_table_stride_req + src_col_ptr[row]]
            new = table[row * block_table_stride_req + mamba_state_idx_ptr[row]]
            base, stride = state_base_addrs_ptr[state], state_block_strides_ptr[state]
            source = pointer_to(base + old * stride, np.uint8)
            target = pointer_to(base + new * stride, np.uint8)
            taps, size = state_conv_widths_ptr[state], state_inner_sizes_ptr[state]
            if taps and CONV_STATE_DIM_FIRST:
                size = state_dim_row_count_ptr[state]
            for byte in range(max(taps, 1) * size * state_elem_sizes_ptr[state]):
                target[byte] = source[byte]


@replaces_kernel
def undo_rejected(start: int, stop: int) -> None:
    """With one token a step, a state is always where it belongs."""


@replaces_kernel
def note_accepted(start: int, stop: int) -> None:
    """It is 1 from admission on."""


@replaces_kernel
def zero_blocks(
    start: int,
    stop: int,
    grid_columns: int,
    seg_addrs_ptr: Pointer,
    seg_block_strides_ptr: Pointer,
    seg_page_sizes_ptr: Pointer,
    block_ids_ptr: Pointer,
) -> None:
    for i in range(start, stop):
        for segment in range(grid_columns):
            words = pointer_to(seg_addrs_ptr[segment], np.int32)
            first = block_ids_ptr[i] * seg_block_strides_ptr[segment]
            for word in range(first, first + seg_page_sizes_ptr[segment]):
                words[word] = 0
