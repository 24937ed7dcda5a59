"""Triton kernels for `stages/drafters/lookup.py`."""

import torch
import triton
import triton.language as tl

from vllm_plugin_zero.executor.buffers import RequestTensors

# So many programs share a request's tokens, in blocks of this size.
_PARTS, _BLOCK = 8, 512


def look_up(
    rows: torch.Tensor,
    allowed: torch.Tensor,
    requests: RequestTensors,
    count: int,
    shortest: int,
    longest: int,
) -> None:
    # A match scores `length * max_model_len + end`, so the longest and then latest wins.
    scores = rows.new_empty((len(rows), _PARTS), dtype=torch.int32)
    _scan[len(rows), _PARTS](rows, allowed, requests, scores, longest, _PARTS, _BLOCK)
    block = triton.next_power_of_2(requests.num_drafts)
    _continue[(len(rows),)](
        rows, requests, scores, count, shortest, _PARTS, block, num_warps=1
    )


@triton.jit
def _scan(
    rows: tl.tensor,
    allowed: tl.tensor,
    requests: RequestTensors,
    scores: tl.tensor,
    longest: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, part = tl.program_id(0), tl.program_id(1)
    row = tl.load(rows + i)
    searches = tl.load(allowed + row, mask=row >= 0, other=0) != 0
    total = tl.load(requests.total_len + row, mask=searches, other=0)
    tokens, best = requests.token_ids + row * requests.max_model_len, 0
    for start in range(1 + part * BLOCK, total, PARTS * BLOCK):
        end = start + tl.arange(0, BLOCK)
        matches, length, back = end < total, tl.zeros([BLOCK], tl.int32), 1
        # The tokens are in host memory, so only those of surviving matches are read.
        while (back <= longest) & (tl.max(matches.to(tl.int32)) > 0):
            matches &= end >= back
            earlier = tl.load(tokens + end - back, mask=matches)
            matches &= earlier == tl.load(tokens + total - back)
            length += matches.to(tl.int32)
            back += 1
        score = tl.where(length > 0, length * requests.max_model_len + end, 0)
        best = tl.maximum(best, tl.max(score))
    tl.store(scores + i * PARTS + part, best)


@triton.jit(do_not_specialize=["count"])
def _continue(
    rows: tl.tensor,
    requests: RequestTensors,
    scores: tl.tensor,
    count: tl.tensor,
    shortest: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, j = tl.program_id(0), tl.arange(0, BLOCK)
    best = tl.max(tl.load(scores + i * PARTS + tl.arange(0, PARTS)))
    if best // requests.max_model_len >= shortest:
        row, end = tl.load(rows + i), best % requests.max_model_len
        source = end + j % (tl.load(requests.total_len + row) - end)
        drafts = tl.load(requests.token_ids + row * requests.max_model_len + source)
        tl.store(requests.draft_tokens + row * requests.num_drafts + j, drafts, j < count)
