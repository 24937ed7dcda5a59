"""Triton kernels for `stages/drafters/history.py`."""

import triton
import triton.language as tl

from vllm_plugin_zero.cuda.stage_kernels import one_warp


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
