"""The passes of vLLM's speculators, outside of their own graphs."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState, BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch

_EAGER = CUDAGraphMode.NONE


def load_sampling_state(
    speculator: Any, rows: torch.Tensor, temperature: torch.Tensor, seeds: torch.Tensor
) -> None:
    speculator._copy_request_inputs(len(rows), rows, temperature, seeds)


def run_first_pass(
    speculator: Any, batch_size: int, tokens: int, attention: AttentionState
) -> None:
    speculator.on_prefill_begin(batch_size)
    speculator._prefill(batch_size, tokens, *attention, None, _EAGER)
    speculator.on_prefill_end(batch_size)


def begin_decode_passes(
    speculator: Any, scored: InputBatch, num_rejected: torch.Tensor
) -> None:
    size = scored.num_reqs
    padded = BatchExecutionDescriptor(_EAGER, num_tokens=size, num_reqs=size)
    speculator._prepare_decode_inputs(scored, num_rejected, size, False, padded)
    speculator.on_multi_step_decode_begin(size)


def run_decode_pass(
    speculator: Any, batch_size: int, attention: AttentionState, drafts: int
) -> None:
    speculator._decode(batch_size, batch_size, *attention, None, _EAGER, drafts)


def plan_block(speculator: Any, batch_size: int) -> AttentionState:
    """A block drafter's metadata, which need not be causal."""
    from vllm.v1.worker.gpu.spec_decode.dflash import cudagraph

    return cudagraph._prepare_dflash_inputs_to_capture(
        batch_size,
        batch_size * speculator.num_query_per_req,
        speculator.input_buffers,
        speculator.block_tables,
        speculator.attn_groups,
        speculator.kv_cache_config,
        speculator.max_model_len,
        skip_attn=False,
        causal=speculator._group_causal,
    )


def context_slots(speculator: Any) -> torch.Tensor:
    """[the draft's KV groups, tokens]: where the target's hidden states are stored."""
    return speculator._context_slot_mappings


def store_context(
    speculator: Any,
    scored: InputBatch,
    hidden: torch.Tensor,
    aux_hidden: list[torch.Tensor] | None,
    num_rejected: torch.Tensor,
) -> None:
    speculator._store_hidden_states(scored.num_tokens, hidden, aux_hidden)
    speculator.prepare_context_anchor(
        scored.num_reqs, scored.query_start_loc, num_rejected
    )
    speculator._precompute_context_kv(0, scored.num_tokens)


def run_block_pass(speculator: Any, batch_size: int, attention: AttentionState) -> None:
    tokens = batch_size * speculator.num_query_per_req
    speculator._generate_draft(batch_size, tokens, *attention, None, _EAGER)


def load_module_inputs(
    speculator: Any,
    hidden: torch.Tensor,
    scored: InputBatch,
    num_sampled: torch.Tensor,
    num_rejected: torch.Tensor,
    last_sampled: torch.Tensor,
    next_prefill_tokens: torch.Tensor,
) -> None:
    speculator._prepare_inputs(
        hidden,
        scored,
        scored.num_tokens,
        scored.num_tokens // scored.num_reqs,
        num_sampled,
        num_rejected,
        last_sampled,
        next_prefill_tokens,
    )


def run_modules(
    speculator: Any, batch_size: int, tokens: int, attention: AttentionState
) -> None:
    speculator._generate_drafts(batch_size, tokens, *attention, None, _EAGER)
