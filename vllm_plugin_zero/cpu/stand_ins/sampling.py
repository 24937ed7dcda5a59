"""Stand-ins for vLLM's sampler."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at, load, store
from vllm_plugin_zero.cpu.kernels.sampling import draw, pick_best, truncate
from vllm_plugin_zero.cpu.stand_ins.adapter import (
    RUNNER,
    replaces_function,
    replaces_kernel,
)


@replaces_kernel(f"{RUNNER}.sample.gumbel._temperature_kernel")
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


@replaces_function("vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton")
def apply_top_k_top_p(
    original: Callable[..., torch.Tensor],
    logits: torch.Tensor,
    k: torch.Tensor | None,
    p: torch.Tensor | None,
    has_topp_only_rows: bool = True,
) -> torch.Tensor:
    return truncate(logits, k, p)


@replaces_function(f"{RUNNER}.sample.gumbel.gumbel_sample")
def gumbel_sample(
    original: Callable[..., torch.Tensor],
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    pos: torch.Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: torch.Tensor | None = None,
    logits_cache_col: torch.Tensor | None = None,
    **options: Any,
) -> torch.Tensor:
    arguments = logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature
    per_token_column = logits_cache_col is not None and logits_cache_col.dim() > 0
    if per_token_column or any(
        o is not None and o is not False for o in options.values()
    ):
        return original(
            *arguments, is_drafting, logits_cache, logits_cache_col, **options
        )
    return draw(*arguments, is_drafting, logits_cache, logits_cache_col)


@replaces_function(f"{RUNNER}.sample.greedy_argmax.greedy_argmax")
def greedy_argmax(
    original: Callable[..., torch.Tensor], logits: torch.Tensor
) -> torch.Tensor:
    return pick_best(logits)
