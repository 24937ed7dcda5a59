"""Stand-ins for vLLM's rejection sampler."""

from collections.abc import Callable
from typing import Any

import torch

from vllm_plugin_zero.cpu.kernels.pointers import Pointer
from vllm_plugin_zero.cpu.kernels.verification import verify
from vllm_plugin_zero.cpu.stand_ins.adapter import (
    SPECULATORS,
    replaces_function,
    replaces_kernel,
)


@replaces_kernel(f"{SPECULATORS}.rejection_sampler._gather_draft_sampled_kernel")
def gather_draft_sampled(
    start: int,
    stop: int,
    draft_sampled_ptr: Pointer,
    pos_ptr: Pointer,
    input_ids_ptr: Pointer,
    positions_ptr: Pointer,
    logits_indices_ptr: Pointer,
    expanded_idx_mapping_ptr: Pointer,
    expanded_local_pos_ptr: Pointer,
    prefill_len_ptr: Pointer,
    num_logits: int,
) -> None:
    for i in range(num_logits):
        token, step = logits_indices_ptr[i], expanded_local_pos_ptr[i]
        pos_ptr[i] = positions_ptr[token]
        # Drafts that only pad a request's last prompt token were never proposed.
        in_prompt = pos_ptr[i] - step < prefill_len_ptr[expanded_idx_mapping_ptr[i]]
        draft_sampled_ptr[i] = -1 if step > 0 and in_prompt else input_ids_ptr[token]


@replaces_function(f"{SPECULATORS}.rejection_sampler_utils.rejection_sample")
def rejection_sample(
    original: Callable[..., tuple[torch.Tensor, torch.Tensor]],
    target_logits: torch.Tensor,
    draft_logits_cache: Any,
    draft_sampled: torch.Tensor,
    cu_num_logits: torch.Tensor,
    pos: torch.Tensor,
    idx_mapping: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    expanded_local_pos: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    num_speculative_steps: int,
    synthetic_conditional_rates: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    batch = draft_sampled, cu_num_logits, pos, idx_mapping
    sampling = temperature, seed, num_speculative_steps
    if (
        synthetic_conditional_rates is not None
        or any(
            map(options.get, ("use_fp64", "use_block_verification", "fly_window_size"))
        )
        or options.get("watermark_key") is not None
        or getattr(draft_logits_cache, "row_mapping", None) is not None
    ):
        return original(
            target_logits,
            draft_logits_cache,
            *batch,
            expanded_idx_mapping,
            expanded_local_pos,
            *sampling,
            synthetic_conditional_rates,
            **options,
        )
    draft_logits = None if draft_logits_cache is None else draft_logits_cache.values
    return verify(target_logits, draft_logits, *batch, *sampling)
