"""Stand-ins for the kernels that feed draft models, EAGLE heads and MTP heads."""

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import Pointer
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel


@inlined
def close_batch(
    requests: int, capacity: int, tokens: int, query_starts: Pointer, seq_lens: Pointer
) -> None:
    """Close the batch, and leave the rows after it empty."""
    for i in range(requests, capacity + 1):
        query_starts[i] = tokens
    for i in range(requests, capacity):
        seq_lens[i] = 0


@replaces_kernel()
def prepare_draft_model_pass(
    start: int,
    stop: int,
    target_input_ids_ptr: Pointer,
    target_positions_ptr: Pointer,
    last_sampled_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    out_input_ids_ptr: Pointer,
    out_positions_ptr: Pointer,
    last_token_indices_ptr: Pointer,
    out_query_start_loc_ptr: Pointer,
    out_seq_lens_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    seq_lens_ptr: Pointer,
    num_rejected_ptr: Pointer,
    max_num_reqs: int,
    max_model_len: int,
) -> None:
    """Each request's kept tokens, then its newest, in one slot more than it had."""
    for i in range(start, stop):
        first = query_start_loc_ptr[i]
        scored, out = query_start_loc_ptr[i + 1] - first, first + i
        kept = scored - num_rejected_ptr[i]
        for j in range(scored + 1):
            out_input_ids_ptr[out + j] = (
                target_input_ids_ptr[first + j] if j < kept else 0
            )
            position = target_positions_ptr[first] + j
            out_positions_ptr[out + j] = min(position, max_model_len - 1)
        out_input_ids_ptr[out + kept] = last_sampled_ptr[idx_mapping_ptr[i]]
        out_query_start_loc_ptr[i], last_token_indices_ptr[i] = out, out + kept
        out_seq_lens_ptr[i] = min(seq_lens_ptr[i] + 1, max_model_len)
    tokens = query_start_loc_ptr[stop] + stop
    close_batch(stop, max_num_reqs, tokens, out_query_start_loc_ptr, out_seq_lens_ptr)
    for i in range(stop, max_num_reqs):
        last_token_indices_ptr[i] = 0


@replaces_kernel()
def prepare_first_head_pass(
    start: int,
    stop: int,
    last_token_indices_ptr: Pointer,
    draft_current_step_ptr: Pointer,
    draft_input_ids_ptr: Pointer,
    draft_positions_ptr: Pointer,
    draft_query_start_loc_ptr: Pointer,
    draft_seq_lens_ptr: Pointer,
    target_input_ids_ptr: Pointer,
    target_positions_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    last_sampled_ptr: Pointer,
    next_prefill_tokens_ptr: Pointer,
    num_sampled_ptr: Pointer,
    num_rejected_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    seq_lens_ptr: Pointer,
    max_num_reqs: int,
) -> None:
    """A head pairs each hidden state with the token that came after it."""
    draft_current_step_ptr[0] = 0
    for i in range(start, stop):
        row, first = idx_mapping_ptr[i], query_start_loc_ptr[i]
        last = query_start_loc_ptr[i + 1] - num_rejected_ptr[i] - 1
        for slot in range(first, last):
            draft_input_ids_ptr[slot] = target_input_ids_ptr[slot + 1]
        sampled = num_sampled_ptr[i] > 0
        newest = last_sampled_ptr[row] if sampled else next_prefill_tokens_ptr[row]
        draft_input_ids_ptr[last], last_token_indices_ptr[i] = newest, last
        for slot in range(first, last + 1):
            draft_positions_ptr[slot] = target_positions_ptr[slot]
        draft_query_start_loc_ptr[i], draft_seq_lens_ptr[i] = first, seq_lens_ptr[i]
    tokens = query_start_loc_ptr[stop]
    close_batch(stop, max_num_reqs, tokens, draft_query_start_loc_ptr, draft_seq_lens_ptr)
    for i in range(stop, max_num_reqs):
        last_token_indices_ptr[i] = 0


@replaces_kernel()
def prepare_second_head_pass(
    start: int,
    stop: int,
    draft_tokens_ptr: Pointer,
    draft_tokens_stride: int,
    target_seq_lens_ptr: Pointer,
    num_rejected_ptr: Pointer,
    input_ids_ptr: Pointer,
    positions_ptr: Pointer,
    sample_src_positions_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    seq_lens_ptr: Pointer,
    max_model_len: int,
    max_num_reqs: int,
    ADVANCE_DRAFT_POSITIONS: int,
) -> None:
    requests = stop - 1  # The last program is there to pad.
    for i in range(requests):
        input_ids_ptr[i], query_start_loc_ptr[i] = (
            draft_tokens_ptr[i * draft_tokens_stride],
            i,
        )
        sample_src_positions_ptr[i] += 1
        seq_lens_ptr[i] = target_seq_lens_ptr[i] - num_rejected_ptr[i]
        if ADVANCE_DRAFT_POSITIONS:
            _advance(positions_ptr, seq_lens_ptr, i, max_model_len)
    close_batch(requests, max_num_reqs, requests, query_start_loc_ptr, seq_lens_ptr)


@replaces_kernel()
def finish_head_pass(
    start: int,
    stop: int,
    output_draft_tokens_ptr: Pointer,
    output_draft_tokens_stride: int,
    next_input_hidden_states_ptr: Pointer,
    next_input_hidden_states_stride: int,
    input_ids_ptr: Pointer,
    positions_ptr: Pointer,
    sample_src_positions_ptr: Pointer,
    seq_lens_ptr: Pointer,
    draft_tokens_ptr: Pointer,
    current_draft_step_ptr: Pointer,
    hidden_states_ptr: Pointer,
    hidden_states_stride: int,
    hidden_size: int,
    max_model_len_ptr: Pointer,
    num_speculative_steps: int,
    ADVANCE_DRAFT_POSITIONS: int,
) -> None:
    step = current_draft_step_ptr[0]
    for i in range(start, stop):
        output_draft_tokens_ptr[i * output_draft_tokens_stride + step] = draft_tokens_ptr[
            i
        ]
        if step + 1 >= num_speculative_steps:
            continue
        input_ids_ptr[i] = draft_tokens_ptr[i]
        sample_src_positions_ptr[i] += 1
        for j in range(hidden_size):
            value = hidden_states_ptr[i * hidden_states_stride + j]
            next_input_hidden_states_ptr[i * next_input_hidden_states_stride + j] = value
        if ADVANCE_DRAFT_POSITIONS:
            _advance(positions_ptr, seq_lens_ptr, i, max_model_len_ptr[0])


@inlined
def _advance(positions: Pointer, seq_lens: Pointer, i: int, max_model_len: int) -> None:
    positions[i] = min(positions[i] + 1, max_model_len - 1)
    seq_lens[i] = min(seq_lens[i] + 1, max_model_len)
