"""Stand-ins for vLLM's sampler."""

from typing import Any

import torch

from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at, load, store
from vllm_plugin_zero.cpu.kernels.sampling import draw, pick_best, truncate
from vllm_plugin_zero.cpu.stand_ins.adapter import (
    replaces_function,
    replaces_kernel,
)


@replaces_kernel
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


@replaces_function
def apply_top_k_top_p(
    logits: torch.Tensor, k: torch.Tensor | None, p: torch.Tensor | None
) -> torch.Tensor:
    return logits if k is None and p is None else truncate(logits, k, p)


@replaces_function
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
) -> Any:
    if logits_cache_col is not None and logits_cache_col.dim() > 0:
        return NotImplemented  # A column for each token.
    arguments = logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature
    return draw(*arguments, is_drafting, logits_cache, logits_cache_col)


@replaces_function
def greedy_argmax(logits: torch.Tensor) -> torch.Tensor:
    return pick_best(logits)
