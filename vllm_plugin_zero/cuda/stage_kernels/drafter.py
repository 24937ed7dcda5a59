"""Triton kernels for `stages/drafters`."""

import triton
import triton.language as tl

from vllm_plugin_zero.cuda.stage_kernels import one_warp
from vllm_plugin_zero.executor.buffers import RequestTensors


@one_warp(lanes="requests.num_drafts")
@triton.jit(do_not_specialize=["count"])
def publish(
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


@one_warp(lanes="count")
@triton.jit
def void_finished(
    live_rows: tl.tensor, values: tl.tensor, count: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    i, j = tl.program_id(0), tl.arange(0, BLOCK)
    if tl.load(live_rows + i) < 0:
        tl.store(values + i * count + j, -1, mask=j < count)


@one_warp(lanes="num_scores")
@triton.jit
def measure_ngram(
    rows: tl.tensor,
    scores: tl.tensor,
    total_len: tl.tensor,
    lens: tl.tensor,
    matches: tl.tensor,
    num_scores: tl.constexpr,
    radix: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, j = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(rows + i)
    best = tl.max(tl.load(scores + i * num_scores + j, mask=j < num_scores, other=0))
    matched = (best > 0) & (row >= 0)
    end = (best - 1) // radix + (best - 1) % radix
    following = tl.load(total_len + row, mask=matched, other=0) - end
    tl.store(matches + row, tl.maximum(best - 1, 0) // radix, mask=row >= 0)
    tl.store(lens + i, tl.where(matched, following, 0))
