"""Stand-ins for vLLM's rejection sampler."""

from typing import Any

import torch

from vllm_plugin_zero.cpu.kernels.pointers import Pointer
from vllm_plugin_zero.cpu.kernels.verification import verify
from vllm_plugin_zero.cpu.stand_ins.adapter import (
    replaces_function,
    replaces_kernel,
)


@replaces_kernel()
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


@replaces_function(
    ignored="expanded_idx_mapping expanded_local_pos skip_masked_vocab_blocks "
    "fly_entropy_threshold fly_entropy_top_k",
    declined="synthetic_conditional_rates use_fp64 fly_window_size contexts "
    "watermarking watermarking_skip_mask watermark_key",
    added={"draft_temperature": None},
)
def rejection_sample(
    target_logits: torch.Tensor,
    draft_logits_cache: Any,
    draft_sampled: torch.Tensor,
    cu_num_logits: torch.Tensor,
    pos: torch.Tensor,
    idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    draft_temperature: torch.Tensor | None,
    seed: torch.Tensor,
    num_speculative_steps: int,
    use_block_verification: bool,
) -> Any:
    if draft_logits_cache is not None and draft_logits_cache.row_mapping is not None:
        return NotImplemented
    return verify(
        target_logits,
        None if draft_logits_cache is None else draft_logits_cache.values,
        draft_sampled,
        cu_num_logits,
        pos,
        idx_mapping,
        temperature,
        temperature if draft_temperature is None else draft_temperature,
        seed,
        num_speculative_steps,
        use_block_verification,
    )
