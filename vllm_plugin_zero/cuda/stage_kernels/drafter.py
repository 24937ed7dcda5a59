"""Triton kernels for `stages/drafters/base.py`."""

import torch
import triton
import triton.language as tl

from vllm_plugin_zero.executor.buffers import (
    RequestTensors,
)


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
