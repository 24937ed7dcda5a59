"""Stand-ins for the kernels that feed an MTP head of several modules.

Later modules have read drafts. So where drafts were rejected, the head reads some earlier
tokens again, whose inputs are kept in a small cache.
"""

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at, load, store
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel
from vllm_plugin_zero.cpu.stand_ins.draft_models import close_batch


@inlined
def _copy(target: Pointer, to: int, source: Pointer, origin: int, size: int) -> None:
    for j in range(size):
        store(target, to + j, load(source, origin + j))


@inlined
def _read_again(rejected: int, cached: int) -> int:
    return min(max(rejected - 1, 0), cached)


@replaces_kernel()
def prepare_module_tokens(
    start: int,
    stop: int,
    last_token_indices_ptr: Pointer,
    draft_input_ids_ptr: Pointer,
    draft_positions_ptr: Pointer,
    draft_seq_lens_ptr: Pointer,
    target_input_ids_ptr: Pointer,
    target_positions_ptr: Pointer,
    cached_draft_input_ids_ptr: Pointer,
    cached_draft_input_ids_stride0: int,
    draft_input_id_overrides_ptr: Pointer,
    draft_input_id_overrides_stride0: int,
    idx_mapping_ptr: Pointer,
    last_sampled_ptr: Pointer,
    next_prefill_tokens_ptr: Pointer,
    next_prefill_tokens_stride0: int,
    num_sampled_ptr: Pointer,
    num_rejected_ptr: Pointer,
    num_cached_tokens_ptr: Pointer,
    target_seq_lens_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    max_num_reqs: int,
    num_speculative_steps: int,
) -> None:
    for i in range(start, stop):
        row, first, sampled = (
            idx_mapping_ptr[i],
            query_start_loc_ptr[i],
            num_sampled_ptr[i],
        )
        kept = query_start_loc_ptr[i + 1] - first - num_rejected_ptr[i]
        again = _read_again(num_rejected_ptr[i], num_cached_tokens_ptr[row])
        cached = at(cached_draft_input_ids_ptr, row * cached_draft_input_ids_stride0)
        for j in range(again + kept):
            draft_positions_ptr[first + j] = target_positions_ptr[first] - again + j
        for j in range(again):
            draft_input_ids_ptr[first + j] = cached[num_speculative_steps - 1 - again + j]
        for j in range(1, kept):
            draft_input_ids_ptr[first + again + j - 1] = target_input_ids_ptr[first + j]
        last_token_indices_ptr[i] = last = first + again + kept - 1
        newest = last_sampled_ptr[row] if sampled else next_prefill_tokens_ptr[row]
        draft_input_ids_ptr[last] = newest
        draft_seq_lens_ptr[i] = target_seq_lens_ptr[i] - again
        # Within a prompt, later modules read its next tokens in place of drafts.
        known = at(draft_input_id_overrides_ptr, i * draft_input_id_overrides_stride0)
        for j in range(1, num_speculative_steps):
            coming = next_prefill_tokens_ptr[j * next_prefill_tokens_stride0 + row]
            known[j - 1] = -1 if sampled else coming
    tokens = query_start_loc_ptr[stop]
    close_batch(stop, max_num_reqs, tokens, query_start_loc_ptr, draft_seq_lens_ptr)
    for i in range(stop, max_num_reqs):
        last_token_indices_ptr[i] = 0


@replaces_kernel()
def prepare_module_states(
    start: int,
    stop: int,
    draft_input_hidden_states_ptr: Pointer,
    draft_input_hidden_states_stride0: int,
    target_hidden_states_ptr: Pointer,
    target_hidden_states_stride0: int,
    cached_target_hidden_states_ptr: Pointer,
    cached_target_hidden_states_stride0: int,
    cached_target_hidden_states_stride1: int,
    input_embeds_ptr: Pointer,
    input_embeds_stride0: int,
    cached_draft_input_embeds_ptr: Pointer,
    cached_draft_input_embeds_stride0: int,
    cached_draft_input_embeds_stride1: int,
    idx_mapping_ptr: Pointer,
    num_rejected_ptr: Pointer,
    num_cached_tokens_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    num_speculative_steps: int,
    hidden_size: int,
    USE_INPUT_EMBEDS: int,
) -> None:
    states, stride = draft_input_hidden_states_ptr, draft_input_hidden_states_stride0
    for i in range(start, stop):
        row, first = idx_mapping_ptr[i], query_start_loc_ptr[i]
        again = _read_again(num_rejected_ptr[i], num_cached_tokens_ptr[row])
        for token in range(first, query_start_loc_ptr[i + 1] - num_rejected_ptr[i]):
            to, origin = (token + again) * stride, token * target_hidden_states_stride0
            _copy(states, to, target_hidden_states_ptr, origin, hidden_size)
        for j in range(again):
            slot, to = num_speculative_steps - 1 - again + j, (first + j) * stride
            origin = row * cached_target_hidden_states_stride0
            origin += slot * cached_target_hidden_states_stride1
            _copy(states, to, cached_target_hidden_states_ptr, origin, hidden_size)
            if USE_INPUT_EMBEDS:
                to, cached = (
                    (first + j) * input_embeds_stride0,
                    cached_draft_input_embeds_ptr,
                )
                origin = row * cached_draft_input_embeds_stride0
                origin += slot * cached_draft_input_embeds_stride1
                _copy(input_embeds_ptr, to, cached, origin, hidden_size)


@replaces_kernel()
def void_trailing_slots(
    start: int,
    stop: int,
    grid_columns: int,
    slot_mappings_ptr: Pointer,
    slot_mappings_stride0: int,
    query_start_loc_ptr: Pointer,
    last_token_indices_ptr: Pointer,
    PAD_ID: int,
) -> None:
    for group in range(start, stop):
        for i in range(grid_columns):
            for token in range(last_token_indices_ptr[i] + 1, query_start_loc_ptr[i + 1]):
                slot_mappings_ptr[group * slot_mappings_stride0 + token] = PAD_ID


@replaces_kernel()
def cache_module_inputs(
    start: int,
    stop: int,
    draft_input_ids_ptr: Pointer,
    draft_input_embeds_ptr: Pointer,
    draft_input_embeds_stride0: int,
    draft_input_hidden_states_ptr: Pointer,
    draft_input_hidden_states_stride0: int,
    cached_draft_input_ids_ptr: Pointer,
    cached_draft_input_ids_stride0: int,
    cached_draft_input_embeds_ptr: Pointer,
    cached_draft_input_embeds_stride0: int,
    cached_draft_input_embeds_stride1: int,
    cached_target_hidden_states_ptr: Pointer,
    cached_target_hidden_states_stride0: int,
    cached_target_hidden_states_stride1: int,
    idx_mapping_ptr: Pointer,
    last_token_indices_ptr: Pointer,
    num_cached_tokens_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    num_speculative_steps: int,
    hidden_size: int,
    USE_INPUT_EMBEDS: int,
) -> None:
    states, embeds = cached_target_hidden_states_ptr, cached_draft_input_embeds_ptr
    for i in range(start, stop):
        row, end = idx_mapping_ptr[i], last_token_indices_ptr[i] + 1
        if row < 0:
            continue
        window = end - (num_speculative_steps - 1)
        first = max(window, query_start_loc_ptr[i])
        num_cached_tokens_ptr[row] = max(end - first, 0)
        ids = at(cached_draft_input_ids_ptr, row * cached_draft_input_ids_stride0)
        for token in range(first, end):
            slot, origin = token - window, token * draft_input_hidden_states_stride0
            ids[slot] = draft_input_ids_ptr[token]
            to = row * cached_target_hidden_states_stride0
            to += slot * cached_target_hidden_states_stride1
            _copy(states, to, draft_input_hidden_states_ptr, origin, hidden_size)
            if USE_INPUT_EMBEDS:
                origin = token * draft_input_embeds_stride0
                to = row * cached_draft_input_embeds_stride0
                to += slot * cached_draft_input_embeds_stride1
                _copy(embeds, to, draft_input_embeds_ptr, origin, hidden_size)


@replaces_kernel()
def shift_tokens(
    start: int,
    stop: int,
    input_ids_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    last_token_indices_ptr: Pointer,
    draft_tokens_ptr: Pointer,
) -> None:
    for i in range(start, stop):
        if idx_mapping_ptr[i] >= 0:
            for token in range(query_start_loc_ptr[i], last_token_indices_ptr[i]):
                input_ids_ptr[token] = input_ids_ptr[token + 1]
            input_ids_ptr[last_token_indices_ptr[i]] = draft_tokens_ptr[i]


@replaces_kernel()
def shift_embeddings(
    start: int,
    stop: int,
    input_embeds_ptr: Pointer,
    input_embeds_stride0: int,
    draft_embeds_ptr: Pointer,
    draft_embeds_stride0: int,
    idx_mapping_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    last_token_indices_ptr: Pointer,
    hidden_size: int,
) -> None:
    embeds, stride = input_embeds_ptr, input_embeds_stride0
    for i in range(start, stop):
        if idx_mapping_ptr[i] >= 0:
            last, newest = last_token_indices_ptr[i], i * draft_embeds_stride0
            for token in range(query_start_loc_ptr[i], last):
                _copy(embeds, token * stride, embeds, (token + 1) * stride, hidden_size)
            _copy(embeds, last * stride, draft_embeds_ptr, newest, hidden_size)
