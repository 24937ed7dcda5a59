"""Triton kernels for `stages/drafters`."""

import torch
import triton
import triton.language as tl

from vllm_plugin_zero.executor.buffers import RequestTensors


def publish(
    rows: torch.Tensor,
    drafts: torch.Tensor,
    lens: torch.Tensor | None,
    count: int,
    requests: RequestTensors,
    proposal_lens: torch.Tensor,
) -> None:
    block = triton.next_power_of_2(requests.num_drafts)
    _publish[(len(rows),)](
        rows, drafts, lens, count, requests, proposal_lens, block, num_warps=1
    )


@triton.jit(do_not_specialize=["count"])
def _publish(
    rows: tl.tensor,
    drafts: tl.tensor,
    lens: tl.tensor,
    count: tl.tensor,
    requests: RequestTensors,
    proposal_lens: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    i, most = tl.program_id(0), requests.num_drafts
    row = tl.load(rows + i)
    if row < 0:
        return
    j = tl.arange(0, BLOCK)
    tokens = tl.load(drafts + i * most + j, mask=j < count, other=-1)
    tl.store(requests.draft_tokens + row * most + j, tokens, mask=j < most)
    if lens is None:
        tl.store(proposal_lens + row, count)
    else:
        tl.store(proposal_lens + row, tl.minimum(tl.load(lens + i), count))


def void_finished(
    live_rows: torch.Tensor,
    context_slots: torch.Tensor,
    width: int,
    query_slots: torch.Tensor,
    queries: int,
    sample_rows: torch.Tensor,
    drafts: int,
) -> None:
    arrays = context_slots, width, query_slots, queries, sample_rows, drafts
    block = triton.next_power_of_2(drafts + 1)
    _void_finished[(len(live_rows),)](live_rows, *arrays, block, num_warps=1)


@triton.jit
def _void_finished(
    live_rows: tl.tensor,
    context_slots: tl.tensor,
    width: tl.constexpr,
    query_slots: tl.tensor,
    queries: tl.constexpr,
    sample_rows: tl.tensor,
    drafts: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, j = tl.program_id(0), tl.arange(0, BLOCK)
    if tl.load(live_rows + i) < 0:
        tl.store(context_slots + i * width + j, -1, mask=j < width)
        tl.store(query_slots + i * queries + j, -1, mask=j < queries)
        tl.store(sample_rows + i * drafts + j, -1, mask=j < drafts)
