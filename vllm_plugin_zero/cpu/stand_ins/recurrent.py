"""Stand-ins for the kernels that keep a hybrid model's states."""

from typing import Any

import numpy as np

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at, pointer_to
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel


@replaces_kernel(ignored="HAS_IDX_MAPPING")
def find_columns(
    start: int,
    stop: int,
    idx_mapping_ptr: Pointer,
    state_idx_ptr: Pointer,
    num_computed_tokens_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    num_accepted_tokens_ptr: Pointer,
    src_col_ptr: Pointer,
    src_off_ptr: Pointer,
    num_reqs: int,
    MAMBA_BLOCK_SIZE: int,
) -> None:
    for i in range(num_reqs):
        row = idx_mapping_ptr[i]
        if row < 0:
            continue
        scheduled = query_start_loc_ptr[i + 1] - query_start_loc_ptr[i]
        column = (num_computed_tokens_ptr[row] + scheduled - 1) // MAMBA_BLOCK_SIZE
        src_col_ptr[row], state_idx_ptr[row] = state_idx_ptr[row], column
        src_off_ptr[row] = max(num_accepted_tokens_ptr[row] - 1, 0)
        if 0 <= src_col_ptr[row] != column:  # The kept state becomes the block's first.
            num_accepted_tokens_ptr[row] = 1


@inlined
def _move(layout: Any, state: int, row: int, old: int, new: int, token: int) -> None:
    """Make the state after `token` in column `old` the first one of column `new`."""
    tables, table_stride, bases, strides, sizes, lengths, widths, groups = layout[:8]
    row_counts, row_strides, dim_first = layout[8:]
    table = at(pointer_to(tables[groups[state]], np.int32), row * table_stride)
    taps, unit = widths[state], sizes[state] * lengths[state]
    lines, line_stride, skipped, size = 1, 0, token * unit, (taps - token) * unit
    if not taps:  # Each token's state has a block of its own.
        old, skipped, size = old + token, 0, unit
    elif dim_first:
        lines, line_stride = row_counts[state], row_strides[state]
        skipped, size = token * sizes[state], (taps - token) * sizes[state]
    source = pointer_to(bases[state] + table[old] * strides[state] + skipped, np.uint8)
    target = pointer_to(bases[state] + table[new] * strides[state], np.uint8)
    for line in range(lines):
        for byte in range(line * line_stride, line * line_stride + size):
            target[byte] = source[byte]


@replaces_kernel(ignored="num_reqs HAS_IDX_MAPPING ZERO_TEMPORAL_TOKEN_BIAS")
def copy_states(
    start: int,
    stop: int,
    grid_columns: int,
    mamba_state_idx_ptr: Pointer,
    src_col_ptr: Pointer,
    token_bias_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    block_table_ptrs_ptr: Pointer,
    block_table_stride_req: int,
    state_base_addrs_ptr: Pointer,
    state_block_strides_ptr: Pointer,
    state_elem_sizes_ptr: Pointer,
    state_inner_sizes_ptr: Pointer,
    state_conv_widths_ptr: Pointer,
    state_group_indices_ptr: Pointer,
    state_dim_row_count_ptr: Pointer,
    state_dim_row_stride_ptr: Pointer,
    CONV_STATE_DIM_FIRST: int,
) -> None:
    layout = (
        block_table_ptrs_ptr,
        block_table_stride_req,
        state_base_addrs_ptr,
        state_block_strides_ptr,
        state_elem_sizes_ptr,
        state_inner_sizes_ptr,
        state_conv_widths_ptr,
        state_group_indices_ptr,
        state_dim_row_count_ptr,
        state_dim_row_stride_ptr,
        CONV_STATE_DIM_FIRST,
    )
    for i in range(start, stop):
        row = idx_mapping_ptr[i]
        if row < 0:
            continue
        old, new = np.int64(src_col_ptr[row]), np.int64(mamba_state_idx_ptr[row])
        for state in range(grid_columns if 0 <= old != new else 0):
            _move(layout, state, row, old, new, token_bias_ptr[row])


@replaces_kernel(
    ignored="num_scheduled_tokens_ptr num_draft_tokens_ptr num_reqs HAS_IDX_MAPPING "
    "PRECOMPUTED_NEW_COMPUTED SKIP_TEMPORAL_STATE_COPY"
)
def save_block_end(
    start: int,
    stop: int,
    grid_columns: int,
    num_accepted_tokens_ptr: Pointer,
    num_accepted_tokens_out_ptr: Pointer,
    mamba_state_idx_ptr: Pointer,
    num_computed_tokens_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    block_size: int,
    block_table_ptrs_ptr: Pointer,
    block_table_stride_req: int,
    state_base_addrs_ptr: Pointer,
    state_block_strides_ptr: Pointer,
    state_elem_sizes_ptr: Pointer,
    state_inner_sizes_ptr: Pointer,
    state_conv_widths_ptr: Pointer,
    state_group_indices_ptr: Pointer,
    state_dim_row_count_ptr: Pointer,
    state_dim_row_stride_ptr: Pointer,
    CONV_STATE_DIM_FIRST: int,
) -> None:
    """If a kept token was a block's last, that block gets the state after it."""
    layout = (
        block_table_ptrs_ptr,
        block_table_stride_req,
        state_base_addrs_ptr,
        state_block_strides_ptr,
        state_elem_sizes_ptr,
        state_inner_sizes_ptr,
        state_conv_widths_ptr,
        state_group_indices_ptr,
        state_dim_row_count_ptr,
        state_dim_row_stride_ptr,
        CONV_STATE_DIM_FIRST,
    )
    for i in range(start, stop):
        row = idx_mapping_ptr[i]
        if row < 0:
            continue
        full, beyond = divmod(np.int64(num_computed_tokens_ptr[row]), block_size)
        token = num_accepted_tokens_ptr[row] - 1 - beyond
        old, new = np.int64(mamba_state_idx_ptr[row]), full - 1
        if token >= 0 and old == new:
            num_accepted_tokens_out_ptr[row] = 1
        moves = token > 0 or (token == 0 and old != new)
        for state in range(grid_columns if moves else 0):
            _move(layout, state, row, old, new, token)


@replaces_kernel()
def note_accepted(
    start: int,
    stop: int,
    idx_mapping_ptr: Pointer,
    num_sampled_ptr: Pointer,
    num_accepted_ptr: Pointer,
) -> None:
    for i in range(start, stop):
        if idx_mapping_ptr[i] >= 0:
            num_accepted_ptr[idx_mapping_ptr[i]] = max(num_sampled_ptr[i], 1)


@replaces_kernel()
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
