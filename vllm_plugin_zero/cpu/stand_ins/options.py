"""Stand-ins for the request options that change logits."""

import math

import numpy as np

from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at
from vllm_plugin_zero.cpu.kernels.sampling import apply_mask, argmax
from vllm_plugin_zero.cpu.kernels.workspace import workspace
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel


@replaces_kernel()
def min_p(
    start: int,
    stop: int,
    logits_ptr: Pointer,
    logits_stride: int,
    expanded_idx_mapping_ptr: Pointer,
    min_p_ptr: Pointer,
    vocab_size: int,
) -> None:
    for i in range(start, stop):
        logits, share = (
            at(logits_ptr, i * logits_stride),
            min_p_ptr[expanded_idx_mapping_ptr[i]],
        )
        if share:
            floor = logits[argmax(logits, vocab_size)] + np.float32(math.log(share))
            for token in range(vocab_size):
                logits[token] = -np.inf if logits[token] < floor else logits[token]


@replaces_kernel()
def count_tokens(
    start: int,
    stop: int,
    expanded_idx_mapping_ptr: Pointer,
    all_token_ids_ptr: Pointer,
    all_token_ids_stride: int,
    prompt_len_ptr: Pointer,
    prefill_len_ptr: Pointer,
    prompt_bin_mask_ptr: Pointer,
    prompt_bin_mask_stride: int,
    output_bin_counts_ptr: Pointer,
    output_bin_counts_stride: int,
) -> None:
    for i in range(start, stop):
        row = expanded_idx_mapping_ptr[i]
        for position in range(prefill_len_ptr[row]):
            token = all_token_ids_ptr[row * all_token_ids_stride + position]
            if position < prompt_len_ptr[row]:
                prompt_bin_mask_ptr[row * prompt_bin_mask_stride + token // 32] |= (
                    1 << token % 32
                )
            else:
                output_bin_counts_ptr[row * output_bin_counts_stride + token] += 1


@replaces_kernel()
def penalties(
    start: int,
    stop: int,
    logits_ptr: Pointer,
    logits_stride: int,
    expanded_idx_mapping_ptr: Pointer,
    token_ids_ptr: Pointer,
    expanded_local_pos_ptr: Pointer,
    repetition_penalty_ptr: Pointer,
    frequency_penalty_ptr: Pointer,
    presence_penalty_ptr: Pointer,
    prompt_bin_mask_ptr: Pointer,
    prompt_bin_mask_stride: int,
    output_bin_counts_ptr: Pointer,
    output_bin_counts_stride: int,
    vocab_size: int,
) -> None:
    for i in range(start, stop):
        row, logits = expanded_idx_mapping_ptr[i], at(logits_ptr, i * logits_stride)
        repetition, frequency = repetition_penalty_ptr[row], frequency_penalty_ptr[row]
        presence, in_prompt = (
            presence_penalty_ptr[row],
            at(prompt_bin_mask_ptr, row * prompt_bin_mask_stride),
        )
        if repetition == 1 and frequency == 0 and presence == 0:
            continue
        in_output = at(output_bin_counts_ptr, row * output_bin_counts_stride)
        drafts = expanded_local_pos_ptr[i]  # Drafts before this token are penalised too.
        for word in range((vocab_size + 31) >> 5):
            # Most groups of 32 tokens have none that occurred.
            first, seen = word << 5, np.int32(in_prompt[word])
            if first + 32 <= vocab_size:
                for bit in range(32):
                    seen = np.int32(seen | in_output[first + bit])
                for back in range(drafts):
                    seen = np.int32(seen | np.int32(token_ids_ptr[i - back] >> 5 == word))
                if not seen:
                    continue
            for token in range(first, min(first + 32, vocab_size)):
                count = in_output[token]
                for back in range(drafts):
                    count += token_ids_ptr[i - back] == token
                if count or in_prompt[word] >> (token & 31) & 1:
                    logits[token] *= (
                        np.float32(1) / repetition if logits[token] > 0 else repetition
                    )
                if count:
                    logits[token] -= frequency * np.float32(count)
                    logits[token] -= presence


@replaces_kernel()
def bias(
    start: int,
    stop: int,
    logits_ptr: Pointer,
    logits_stride: int,
    vocab_size: int,
    expanded_idx_mapping_ptr: Pointer,
    num_allowed_token_ids_ptr: Pointer,
    allowed_token_ids_ptr: Pointer,
    allowed_token_ids_stride: int,
    num_logit_bias_ptr: Pointer,
    bias_token_ids_ptr: Pointer,
    bias_token_ids_stride: int,
    bias_ptr: Pointer,
    bias_stride: int,
    pos_ptr: Pointer,
    min_lens_ptr: Pointer,
    num_stop_token_ids_ptr: Pointer,
    restore_when_all_masked_ptr: Pointer,
    stop_token_ids_ptr: Pointer,
    stop_token_ids_stride: int,
    CHECK_ALL_MASKED_ROWS: int,
) -> None:
    """Allowed ids, then the bias, then `min_tokens`."""
    saved = workspace(max(allowed_token_ids_stride, stop_token_ids_stride), np.float32)
    for i in range(start, stop):
        row, logits = expanded_idx_mapping_ptr[i], at(logits_ptr, i * logits_stride)
        ids, count = (
            at(allowed_token_ids_ptr, row * allowed_token_ids_stride),
            num_allowed_token_ids_ptr[row],
        )
        if count:
            for j in range(count):
                saved[j] = logits[ids[j]]
            for token in range(vocab_size):
                logits[token] = -np.inf
            for j in range(count):
                logits[ids[j]] = saved[j]

        for j in range(num_logit_bias_ptr[row]):
            token = bias_token_ids_ptr[row * bias_token_ids_stride + j]
            logits[token] += bias_ptr[row * bias_stride + j]

        if pos_ptr[i] + 1 >= min_lens_ptr[row]:
            continue
        ids, count = (
            at(stop_token_ids_ptr, row * stop_token_ids_stride),
            num_stop_token_ids_ptr[row],
        )
        for j in range(count):
            saved[j] = logits[ids[j]]
        for j in range(count):
            logits[ids[j]] = -np.inf
        # A grammar that allows nothing but a stop outranks `min_tokens`.
        may_restore = CHECK_ALL_MASKED_ROWS and restore_when_all_masked_ptr[row]
        if may_restore and logits[argmax(logits, vocab_size)] == -np.inf:
            for j in range(count):
                if math.isfinite(saved[j]):
                    logits[ids[j]] = saved[j]


@replaces_kernel()
def bad_words(
    start: int,
    stop: int,
    logits_ptr: Pointer,
    logits_stride: int,
    expanded_idx_mapping_ptr: Pointer,
    bad_word_token_ids_ptr: Pointer,
    bad_word_token_ids_stride: int,
    bad_word_offsets_ptr: Pointer,
    bad_word_offsets_stride: int,
    num_bad_words_ptr: Pointer,
    all_token_ids_ptr: Pointer,
    all_token_ids_stride: int,
    prompt_len_ptr: Pointer,
    total_len_ptr: Pointer,
    input_ids_ptr: Pointer,
    expanded_local_pos_ptr: Pointer,
) -> None:
    for i in range(start, stop):
        row, drafts = expanded_idx_mapping_ptr[i], expanded_local_pos_ptr[i]
        end = at(all_token_ids_ptr, row * all_token_ids_stride + total_len_ptr[row])
        generated = total_len_ptr[row] - prompt_len_ptr[row] + drafts
        offsets = at(bad_word_offsets_ptr, row * bad_word_offsets_stride)
        for word in range(num_bad_words_ptr[row]):
            last = at(
                bad_word_token_ids_ptr,
                row * bad_word_token_ids_stride + offsets[word + 1] - 1,
            )
            lead_in, back = offsets[word + 1] - offsets[word] - 1, 0
            while back < lead_in <= generated:
                seen = (
                    input_ids_ptr[i - back] if back < drafts else end[drafts - back - 1]
                )
                if seen != last[-1 - back]:
                    break
                back += 1
            if back == lead_in:
                logits_ptr[i * logits_stride + last[0]] = -np.inf


@replaces_kernel()
def grammar(
    start: int,
    stop: int,
    logits_ptr: Pointer,
    logits_stride: int,
    logits_indices_ptr: Pointer,
    cu_num_logits_ptr: Pointer,
    bitmask_ptr: Pointer,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
) -> None:
    for i in range(start, stop):
        request, step = divmod(np.int64(logits_indices_ptr[i]), MASK_STRIDE)
        logit, allowed = (
            cu_num_logits_ptr[request] + step,
            at(bitmask_ptr, i * bitmask_stride),
        )
        if logit < cu_num_logits_ptr[request + 1]:
            logits = at(logits_ptr, logit * logits_stride)
            apply_mask(logits, vocab_size, allowed, bitmask_stride)
