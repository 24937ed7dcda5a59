"""Stand-ins for the kernels that prepare a stock step and book its result."""

from vllm_plugin_zero.cpu.kernels.pointers import Pointer, address_of, at
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel


@replaces_kernel()
def prepare_prefill_inputs(
    start: int,
    stop: int,
    input_ids_ptr: Pointer,
    next_prefill_tokens_ptr: Pointer,
    next_prefill_tokens_stride: int,
    num_lookahead: int,
    idx_mapping_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    all_token_ids_ptr: Pointer,
    all_token_ids_stride: int,
    prefill_lens_ptr: Pointer,
    num_computed_tokens_ptr: Pointer,
) -> None:
    for i in range(start, stop):
        row, first = idx_mapping_ptr[i], query_start_loc_ptr[i]
        left = prefill_lens_ptr[row] - num_computed_tokens_ptr[row]
        if left <= 0:
            continue
        tokens = at(all_token_ids_ptr, row * all_token_ids_stride)
        tokens = at(tokens, num_computed_tokens_ptr[row])
        count = query_start_loc_ptr[i + 1] - first
        for j in range(count):
            input_ids_ptr[first + j] = tokens[j]
        for j in range(num_lookahead):
            ahead = tokens[count + j] if count + j < left else 0
            next_prefill_tokens_ptr[j * next_prefill_tokens_stride + row] = ahead


@replaces_kernel()
def prepare_pos_seq_lens(
    start: int,
    stop: int,
    pos_ptr: Pointer,
    seq_lens_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    num_computed_tokens_ptr: Pointer,
    max_num_reqs: int,
) -> None:
    requests = stop - 1  # The last program is there to pad.
    for i in range(requests):
        computed = num_computed_tokens_ptr[idx_mapping_ptr[i]]
        first = query_start_loc_ptr[i]
        count = query_start_loc_ptr[i + 1] - first
        seq_lens_ptr[i] = computed + count
        for j in range(count):
            pos_ptr[first + j] = computed + j
    for i in range(requests, max_num_reqs):
        seq_lens_ptr[i] = 0


@replaces_kernel()
def combine_sampled_and_draft_tokens(
    start: int,
    stop: int,
    input_ids_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    last_sampled_tokens_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    seq_lens_ptr: Pointer,
    prefill_len_ptr: Pointer,
    draft_tokens_ptr: Pointer,
    draft_tokens_stride: int,
    cu_num_logits_ptr: Pointer,
    logits_indices_ptr: Pointer,
    NUM_NEW_SAMPLED_TOKENS: int,
) -> None:
    for i in range(start, stop):
        row = idx_mapping_ptr[i]
        scored = cu_num_logits_ptr[i + 1] - cu_num_logits_ptr[i]
        first = query_start_loc_ptr[i + 1] - scored
        for j in range(scored):
            logits_indices_ptr[cu_num_logits_ptr[i] + j] = first + j
        generated = seq_lens_ptr[i] - prefill_len_ptr[row]
        if generated <= 0:
            continue
        if NUM_NEW_SAMPLED_TOKENS and generated >= scored:
            input_ids_ptr[first] = last_sampled_tokens_ptr[row]
        for j in range(scored - NUM_NEW_SAMPLED_TOKENS):
            draft = draft_tokens_ptr[row * draft_tokens_stride + j]
            input_ids_ptr[first + NUM_NEW_SAMPLED_TOKENS + j] = draft


@replaces_kernel(added={"IS_SINGLE_TOKEN": False})
def get_num_sampled_and_rejected(
    start: int,
    stop: int,
    num_sampled_ptr: Pointer,
    num_rejected_ptr: Pointer,
    seq_lens_ptr: Pointer,
    cu_num_logits_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    prefill_len_ptr: Pointer,
    IS_SINGLE_TOKEN: int,
) -> None:
    for i in range(start, stop):
        if IS_SINGLE_TOKEN:  # The count comes uninitialised.
            num_sampled_ptr[i] = 1
        if seq_lens_ptr[i] < prefill_len_ptr[idx_mapping_ptr[i]]:
            num_sampled_ptr[i] = num_rejected_ptr[i] = 0
        else:
            scored = cu_num_logits_ptr[i + 1] - cu_num_logits_ptr[i]
            num_rejected_ptr[i] = scored - num_sampled_ptr[i]


@replaces_kernel()
def post_update(
    start: int,
    stop: int,
    idx_mapping_ptr: Pointer,
    num_computed_tokens_ptr: Pointer,
    last_sampled_tokens_ptr: Pointer,
    output_bin_counts_ptr: Pointer,
    output_bin_counts_stride: int,
    sampled_tokens_ptr: Pointer,
    sampled_tokens_stride: int,
    num_sampled_ptr: Pointer,
    num_rejected_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    all_token_ids_ptr: Pointer,
    all_token_ids_stride: int,
    total_len_ptr: Pointer,
    draft_tokens_ptr: Pointer,
    draft_tokens_out_ptr: Pointer,
    num_draft_tokens: int,
) -> None:
    for i in range(start, stop):
        row = idx_mapping_ptr[i]
        if row < 0:
            continue
        for j in range(num_draft_tokens):
            draft = draft_tokens_ptr[i * num_draft_tokens + j]
            draft_tokens_out_ptr[row * num_draft_tokens + j] = draft
        for j in range(num_sampled_ptr[i]):
            token = sampled_tokens_ptr[i * sampled_tokens_stride + j]
            # A scheduler that looks ahead may sample past the last position.
            if total_len_ptr[row] < all_token_ids_stride:
                all_token_ids_ptr[row * all_token_ids_stride + total_len_ptr[row]] = token
            last_sampled_tokens_ptr[row] = token
            total_len_ptr[row] += 1
            if address_of(output_bin_counts_ptr):
                output_bin_counts_ptr[row * output_bin_counts_stride + token] += 1
        if address_of(query_start_loc_ptr):
            scheduled = query_start_loc_ptr[i + 1] - query_start_loc_ptr[i]
            num_computed_tokens_ptr[row] += scheduled
        num_computed_tokens_ptr[row] -= num_rejected_ptr[i]


@replaces_kernel()
def post_update_num_computed_tokens(
    start: int,
    stop: int,
    idx_mapping_ptr: Pointer,
    num_computed_tokens_ptr: Pointer,
    query_start_loc_ptr: Pointer,
) -> None:
    for i in range(start, stop):
        scheduled = query_start_loc_ptr[i + 1] - query_start_loc_ptr[i]
        num_computed_tokens_ptr[idx_mapping_ptr[i]] += scheduled


@replaces_kernel()
def expand_idx_mapping(
    start: int,
    stop: int,
    idx_mapping_ptr: Pointer,
    expanded_idx_mapping_ptr: Pointer,
    expanded_local_pos_ptr: Pointer,
    cu_num_logits_ptr: Pointer,
) -> None:
    for i in range(start, stop):
        for logit in range(cu_num_logits_ptr[i], cu_num_logits_ptr[i + 1]):
            expanded_idx_mapping_ptr[logit] = idx_mapping_ptr[i]
            expanded_local_pos_ptr[logit] = logit - cu_num_logits_ptr[i]


@replaces_kernel()
def prepare_rope_positions(
    start: int,
    stop: int,
    positions_ptr: Pointer,
    positions_stride: int,
    prefill_positions_ptr: Pointer,
    prefill_positions_stride0: int,
    prefill_positions_stride1: int,
    prefill_delta_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    prefill_lens_ptr: Pointer,
    input_positions_ptr: Pointer,
    NUM_DIMS: int,
) -> None:
    for i in range(start, stop):
        row, first = idx_mapping_ptr[i], query_start_loc_ptr[i]
        for axis in range(NUM_DIMS):
            offset = row * prefill_positions_stride0 + axis * prefill_positions_stride1
            for token in range(first, query_start_loc_ptr[i + 1]):
                position = input_positions_ptr[token]
                if input_positions_ptr[first] < prefill_lens_ptr[row]:
                    position = prefill_positions_ptr[offset + position]
                else:
                    position += prefill_delta_ptr[row]
                positions_ptr[axis * positions_stride + token] = position
