"""Stand-ins for the kernels behind `logprobs` and `prompt_logprobs`."""

import math

import numpy as np

from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at, load
from vllm_plugin_zero.cpu.kernels.sampling import argmax
from vllm_plugin_zero.cpu.kernels.simd import exp
from vllm_plugin_zero.cpu.kernels.workspace import workspace
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel


@replaces_kernel()
def log_softmax(
    start: int,
    stop: int,
    output_ptr: Pointer,
    logits_ptr: Pointer,
    logits_stride: int,
    topk_ids_ptr: Pointer,
    topk_ids_stride: int,
    topk: int,
    vocab_size: int,
) -> None:
    weights = workspace(vocab_size, np.float32)
    for i in range(start, stop):
        logits = at(logits_ptr, i * logits_stride)
        peak, mass = load(logits, argmax(logits, vocab_size)), 0.0
        for token in range(vocab_size):
            weights[token] = exp(load(logits, token) - peak)
        for token in range(vocab_size):
            mass += weights[token]
        for j in range(topk):
            logit = load(logits, topk_ids_ptr[i * topk_ids_stride + j])
            output_ptr[i * topk + j] = logit - peak - math.log(mass)


@replaces_kernel()
def ranks(
    start: int,
    stop: int,
    output_ptr: Pointer,
    logits_ptr: Pointer,
    logits_stride: int,
    token_ids_ptr: Pointer,
    vocab_size: int,
    BLOCK_SIZE: int,
) -> None:
    for i in range(start, stop):
        logits, rank = at(logits_ptr, i * logits_stride), 0
        chosen = load(logits, token_ids_ptr[i])
        for token in range(vocab_size):
            rank += load(logits, token) >= chosen
        if chosen == -np.inf:  # vLLM pads its last block with -inf, and counts that too.
            rank += -vocab_size % BLOCK_SIZE
        output_ptr[i] = rank


@replaces_kernel()
def next_prompt_tokens(
    start: int,
    stop: int,
    prompt_logprobs_token_ids_ptr: Pointer,
    query_start_loc_ptr: Pointer,
    idx_mapping_ptr: Pointer,
    num_computed_tokens_ptr: Pointer,
    all_token_ids_ptr: Pointer,
    all_token_ids_stride: int,
) -> None:
    for i in range(start, stop):
        row, first = idx_mapping_ptr[i], query_start_loc_ptr[i]
        for slot in range(first, query_start_loc_ptr[i + 1]):
            position = min(
                num_computed_tokens_ptr[row] + 1 + slot - first, all_token_ids_stride - 1
            )
            prompt_logprobs_token_ids_ptr[slot] = all_token_ids_ptr[
                row * all_token_ids_stride + position
            ]


@replaces_kernel()
def flatten_sampled(
    start: int,
    stop: int,
    flat_sampled_ptr: Pointer,
    sampled_ptr: Pointer,
    sampled_stride: int,
    num_sampled_ptr: Pointer,
    cu_num_logits_ptr: Pointer,
) -> None:
    for i in range(start, stop):
        for j in range(num_sampled_ptr[i]):
            flat_sampled_ptr[cu_num_logits_ptr[i] + j] = sampled_ptr[
                i * sampled_stride + j
            ]


@replaces_kernel()
def list_token_ids(
    start: int,
    stop: int,
    out_token_ids_ptr: Pointer,
    out_token_ids_stride: int,
    out_valid_mask_ptr: Pointer,
    out_valid_mask_stride: int,
    sampled_token_ids_ptr: Pointer,
    topk_indices_ptr: Pointer,
    topk_indices_stride: int,
    expanded_idx_mapping_ptr: Pointer,
    num_per_req_token_ids_ptr: Pointer,
    per_req_token_ids_ptr: Pointer,
    per_req_token_ids_stride: int,
    NUM_TOPK: int,
) -> None:
    for i in range(start, stop):
        row = expanded_idx_mapping_ptr[i]
        source, count = at(topk_indices_ptr, i * topk_indices_stride), NUM_TOPK
        if num_per_req_token_ids_ptr[row]:
            source = at(per_req_token_ids_ptr, row * per_req_token_ids_stride)
            count = num_per_req_token_ids_ptr[row]
        for column in range(count + 1):
            token = source[column - 1] if column else sampled_token_ids_ptr[i]
            out_token_ids_ptr[i * out_token_ids_stride + column] = token
            out_valid_mask_ptr[i * out_valid_mask_stride + column] = True
