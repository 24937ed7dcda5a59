"""Stand-ins for vLLM's sampler."""

import math

import torch

from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at, load, store
from vllm_plugin_zero.cpu.kernels.sampling import draw, pick_best, truncate
from vllm_plugin_zero.cpu.stand_ins.adapter import (
    replaces_function,
    replaces_kernel,
)


@replaces_kernel()
def divide_by_temperature(
    start: int,
    stop: int,
    logits_ptr: Pointer,
    logits_stride: int,
    expanded_idx_mapping_ptr: Pointer,
    temperature_ptr: Pointer,
    vocab_size: int,
) -> None:
    for i in range(start, stop):
        logits = at(logits_ptr, i * logits_stride)
        temperature = temperature_ptr[expanded_idx_mapping_ptr[i]]
        if temperature != 0 and temperature != 1:
            for token in range(vocab_size):
                store(logits, token, load(logits, token) / temperature)


@replaces_function(ignored="has_topp_only_rows")
def apply_top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    return logits if k is None and p is None else truncate(logits, k, p)


@replaces_function(
    declined="use_fp64 logits_cache_source logits_cache_row_mapping", added={"bias": None}
)
def gumbel_sample(
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    pos: torch.Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: torch.Tensor | None,
    logits_cache_col: torch.Tensor | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    if bias is not None:
        logits = logits + bias
    arguments = logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature
    return draw(*arguments, is_drafting, logits_cache, logits_cache_col)


@replaces_function()
def greedy_argmax(logits: torch.Tensor) -> torch.Tensor:
    return pick_best(logits)


@replaces_kernel()
def list_support(
    start: int,
    stop: int,
    logits_ptr: Pointer,
    logits_row_stride: int,
    logits_col_stride: int,
    cu_num_logits_ptr: Pointer,
    num_sampled_tokens_ptr: Pointer,
    token_ids_ptr: Pointer,
    token_ids_row_stride: int,
    packed_mask_ptr: Pointer,
    packed_mask_row_stride: int,
    counts_ptr: Pointer,
    vocab_size: int,
    max_num_kept: int,
    ROWS_PER_REQUEST: int,
) -> None:
    """The tokens that could have been drawn, as a list and as bits."""
    for row in range(start, stop):
        request, step = divmod(row, ROWS_PER_REQUEST)
        logits = at(logits_ptr, (cu_num_logits_ptr[request] + step) * logits_row_stride)
        bits, count = at(packed_mask_ptr, row * packed_mask_row_stride), 0
        for token in range(vocab_size if step < num_sampled_tokens_ptr[request] else 0):
            if token % 8 == 0:
                bits[token // 8] = 0
            if math.isfinite(load(logits, token * logits_col_stride)):
                bits[token // 8] |= 1 << token % 8
                if count < max_num_kept:
                    token_ids_ptr[row * token_ids_row_stride + count] = token
                count += 1
        counts_ptr[row] = count
