"""A stand-in for the kernel that feeds DFlash and DSpark."""

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel
from vllm_plugin_zero.cpu.stand_ins.draft_models import close_batch


@inlined
def _slot(table: Pointer, columns: int, block_size: int, position: int) -> int:
    """-1 in the null block, which stands for one that has left a sliding window."""
    block = table[min(position // block_size, columns - 1)]
    return block * block_size + position % block_size if block else -1


@replaces_kernel(
    ignored="block_stride cp_rank PAD_SLOT_ID CP_SIZE CP_INTERLEAVE NUM_PAD_PROGRAMS"
)
def prepare_block_pass(
    start: int,
    stop: int,
    out_input_ids_ptr: Pointer,
    out_query_positions_ptr: Pointer,
    out_is_padding_ptr: Pointer,
    out_query_start_loc_ptr: Pointer,
    out_seq_lens_ptr: Pointer,
    out_query_slot_mapping_ptr: Pointer,
    out_context_positions_ptr: Pointer,
    out_context_slot_mapping_ptr: Pointer,
    out_sample_indices_ptr: Pointer,
    out_sample_pos_ptr: Pointer,
    out_sample_idx_mapping_ptr: Pointer,
    out_temperature_ptr: Pointer,
    out_seeds_ptr: Pointer,
    target_positions_ptr: Pointer,
    target_query_start_loc_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    last_sampled_ptr: Pointer,
    next_prefill_tokens_ptr: Pointer,
    num_sampled_ptr: Pointer,
    num_rejected_ptr: Pointer,
    temperature_ptr: Pointer,
    seeds_ptr: Pointer,
    block_table_ptr: Pointer,
    block_table_stride: int,
    parallel_drafting_token_id: int,
    block_size: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    num_reqs: int,
    SAMPLE_FROM_ANCHOR: int,
) -> None:
    """The kept tokens become context. The query is the newest token, and then masks."""
    columns, queries, drafts = (
        block_table_stride,
        num_query_per_req,
        num_speculative_steps,
    )
    for i in range(num_reqs):
        row, table = idx_mapping_ptr[i], at(block_table_ptr, i * columns)
        first, end = target_query_start_loc_ptr[i], target_query_start_loc_ptr[i + 1]
        kept = end - num_rejected_ptr[i]
        for token in range(first, end):
            position = target_positions_ptr[token] if token < kept else 0
            slot = _slot(table, columns, block_size, position) if token < kept else -1
            out_context_positions_ptr[token] = position
            out_context_slot_mapping_ptr[token] = slot

        length, unsampled = target_positions_ptr[kept - 1] + 1, 1 - SAMPLE_FROM_ANCHOR
        for j in range(queries):
            place, position = i * queries + j, length + j
            out_input_ids_ptr[place] = parallel_drafting_token_id
            out_is_padding_ptr[place] = False
            out_query_positions_ptr[place] = min(position, max_model_len - 1)
            slot = _slot(table, columns, block_size, position)
            out_query_slot_mapping_ptr[place] = slot if position < max_model_len else -1
            if j >= unsampled:
                sample = i * drafts + j - unsampled
                out_sample_indices_ptr[sample] = place
                out_sample_pos_ptr[sample] = position + SAMPLE_FROM_ANCHOR
                out_sample_idx_mapping_ptr[sample] = row
        sampled = num_sampled_ptr[i] > 0
        newest = last_sampled_ptr[row] if sampled else next_prefill_tokens_ptr[row]
        out_input_ids_ptr[i * queries], out_query_start_loc_ptr[i] = newest, i * queries
        out_seq_lens_ptr[i] = min(length + queries, max_model_len)
        out_temperature_ptr[row], out_seeds_ptr[row] = (
            temperature_ptr[row],
            seeds_ptr[row],
        )

    tokens = num_reqs * queries
    close_batch(num_reqs, max_num_reqs, tokens, out_query_start_loc_ptr, out_seq_lens_ptr)
    for sample in range(num_reqs * drafts, max_num_reqs * drafts):
        out_sample_indices_ptr[sample] = out_sample_pos_ptr[sample] = 0
        out_sample_idx_mapping_ptr[sample] = -1
    for place in range(tokens, max_num_tokens):
        out_input_ids_ptr[place] = out_query_positions_ptr[place] = 0
        out_is_padding_ptr[place], out_query_slot_mapping_ptr[place] = True, -1
