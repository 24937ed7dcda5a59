"""Private parts of vLLM's attention backends."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from vllm.v1.attention import selector

from vllm_plugin_zero.hijack import hijacked

_TRITON_SCRATCH = "softmax_segm_output", "softmax_segm_max", "softmax_segm_expsum"


@contextmanager
def taking_as_decodes(builders: Iterable[Any], width: int) -> Iterator[None]:
    """Without a speculative config, some builders take a row of two for a prefill."""
    with ExitStack() as stack:
        for builder in builders:
            if (builder.reorder_batch_threshold or width) < width:
                reason = "plan a round's drafts as decodes"
                stack.enter_context(
                    hijacked(builder, "reorder_batch_threshold", width, reason=reason)
                )
        yield


def widen_scratch(metadata: Any, width: int, shared: dict[Any, torch.Tensor]) -> None:
    """Triton attention splits a long context among blocks only if its scratch has a row
    for each token, and vLLM has sized that for one token of each request."""
    for name in _TRITON_SCRATCH:
        scratch = getattr(metadata, name, None)
        if scratch is not None and len(scratch) < metadata.num_actual_tokens:
            if (key := (name, scratch.shape[1:])) not in shared:
                shared[key] = scratch.new_empty(width * len(scratch), *scratch.shape[1:])
            setattr(metadata, name, shared[key])


def rebuild_mla_decode(builder: Any, metadata: Any, width: int) -> None:
    """Plan the tiles for the lengths that are on the device now.

    FlashMLA plans in its first call with each decode object, so a recording needs a new
    object to hold that kernel.
    """
    decode, rows = metadata.decode, metadata.num_decodes
    metadata.decode = builder._build_decode(
        block_table_tensor=decode.block_table,
        seq_lens_device=decode.seq_lens,
        max_seq_len=metadata.max_seq_len,
        query_start_loc_cpu=torch.arange(rows + 1, device="cpu") * width,
        query_start_loc_device=metadata.query_start_loc[: rows + 1],
        num_decode_tokens=rows * width,
        max_query_len=width,
        dcp_tot_seq_lens_device=None,
    )


def forget_chosen_backends() -> None:
    """So that vLLM asks the platform again."""
    selector._cached_get_attn_backend.cache_clear()
