"""The passes of vLLM's speculators, outside of their own graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState, BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_plugin_zero.hijack import Original, hijacked

_EAGER = CUDAGraphMode.NONE


@contextmanager
def recordable(
    speculator: Any, live_rows: torch.Tensor, follow: Callable[[int, int], AttentionState]
) -> Iterator[None]:
    """Within this, `propose` writes no KV for a row of -1, and builds no metadata on the
    host. `follow` gives the metadata for so many rows of a width."""

    def take_rows(original: Original, num_reqs: int, *args: Any, **kwargs: Any) -> None:
        original(num_reqs, live_rows, *args[1:], **kwargs)

    def metadata(**kwargs: Any) -> Any:
        return follow(len(live_rows), int(kwargs["query_start_loc_np"][1])).attn_metadata

    patch = partial(hijacked, speculator, reason="record a draft model's pass")
    with (
        patch("_copy_request_inputs", take_rows, mode="wrap"),
        patch("_build_attn_metadata", metadata),
    ):
        yield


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
