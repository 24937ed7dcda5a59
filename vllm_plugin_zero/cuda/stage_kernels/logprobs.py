"""Triton kernels for `stages/options/logprobs.py`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from vllm import envs
from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

from vllm_plugin_zero.executor.buffers import COUNT, Batch, Logits, Results, Verdict
from vllm_plugin_zero.executor.stage import RoundShape
from vllm_plugin_zero.stages.options import logprobs

_COUNT = tl.constexpr(COUNT)
_MOST = tl.constexpr(logprobs.MAX_LOGPROBS)
_SLOTS = tl.constexpr(triton.next_power_of_2(logprobs.MAX_LOGPROBS))
_MOST_NAMED = tl.constexpr(logprobs.MOST_NAMED)
_ENTRY = tl.constexpr(logprobs.ENTRY)
_BLOCK = 4096
_LOWEST = tl.constexpr(-(2**63))
_HIGHEST = tl.constexpr(2**63 - 1)
_LAST_ID = tl.constexpr(2**31 - 1)


class _Summaries(NamedTuple):
    """For each scored token, and each block of the vocabulary."""

    peaks: torch.Tensor
    masses: torch.Tensor  # The sum of exp(logit - peak).
    ranks: torch.Tensor  # The logits that are at least the chosen one.
    keys: torch.Tensor  # Of the block's best logits, in descending order.


def keep_logprobs(
    shape: RoundShape,
    batch: Batch,
    logits: Logits,
    verdict: Verdict,
    results: Results,
    buffers: logprobs.LogprobBuffers,
) -> None:
    """Two launches, whose programs return at once for a request that did not ask."""
    block = min(_BLOCK, triton.next_power_of_2(logits.vocab_size))
    grid = shape.tokens, triton.cdiv(logits.vocab_size, block)
    empty = logits.data.new_empty
    summaries = _Summaries(
        peaks=empty(grid, dtype=torch.float32),
        masses=empty(grid, dtype=torch.float32),
        ranks=empty(grid, dtype=torch.int32),
        keys=empty((*grid, logprobs.MAX_LOGPROBS), dtype=torch.int64),
    )
    common = batch.live_rows, logits, verdict, buffers, summaries, shape.width
    _summarise[grid](*common, block, num_warps=8)
    exact = _best_logprobs(logits) if envs.VLLM_BATCH_INVARIANT else None
    blocks = grid[1], triton.next_power_of_2(grid[1])
    _combine[grid[:1]](*common, results, exact, *blocks)


def _best_logprobs(logits: Logits) -> torch.Tensor:
    """By vLLM's kernel, whose order of summing decides the last bit."""
    rows = logits.data
    return compute_token_logprobs(rows, rows.argmax(-1, keepdim=True))


@triton.jit
def _alternatives(
    live_rows: tl.tensor,
    verdict: Verdict,
    buffers: logprobs.LogprobBuffers,
    i: tl.tensor,
    j: tl.tensor,
) -> tl.tensor:
    """How many this token needs, or -1 if it needs no logprobs."""
    row = tl.load(live_rows + i)
    returned = (row >= 0) & (j < tl.load(verdict.lens + i))
    return tl.load(buffers.alternatives + row, mask=returned, other=-1)


@triton.jit
def _summarise(
    live_rows: tl.tensor,
    logits: Logits,
    verdict: Verdict,
    buffers: logprobs.LogprobBuffers,
    summaries: _Summaries,
    width: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    i, j = place // width, place % width
    wanted = _alternatives(live_rows, verdict, buffers, i, j)
    if wanted < 0:
        return
    scores = logits.data + place * logits.stride
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exists = ids < logits.vocab_size
    block = tl.load(scores + ids, mask=exists, other=float("-inf")).to(tl.float32)
    chosen = tl.load(scores + tl.load(verdict.token_ids + i * verdict.stride + j))

    at = place * tl.num_programs(1) + tl.program_id(1)
    peak = tl.max(block, axis=0)
    weights = tl.where(block == float("-inf"), 0.0, tl.exp(block - peak))
    tl.store(summaries.peaks + at, peak)
    tl.store(summaries.masses + at, tl.sum(weights, axis=0))
    as_good = exists & (block >= chosen.to(tl.float32))
    tl.store(summaries.ranks + at, tl.sum(as_good.to(tl.int32), axis=0))

    # A key sorts by logit, and then by lower id, so no two are equal.
    bits = block.to(tl.int32, bitcast=True)
    ordered = (bits ^ ((bits >> 31) & _LAST_ID)).to(tl.int64)
    keys = tl.where(exists, (ordered << 32) + (_LAST_ID - ids), _LOWEST)
    best = tl.full((), _HIGHEST, tl.int64)
    for n in range(wanted):
        best = tl.max(tl.where(keys < best, keys, _LOWEST), axis=0)
        tl.store(summaries.keys + at * _MOST + n, best)


@triton.jit
def _combine(
    live_rows: tl.tensor,
    logits: Logits,
    verdict: Verdict,
    buffers: logprobs.LogprobBuffers,
    summaries: _Summaries,
    width: tl.constexpr,
    results: Results,
    best_logprobs: tl.tensor,
    blocks: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    i, j = place // width, place % width
    wanted = _alternatives(live_rows, verdict, buffers, i, j)
    if wanted < 0:
        return
    at, exists = place * blocks + tl.arange(0, BLOCKS), tl.arange(0, BLOCKS) < blocks
    peaks = tl.load(summaries.peaks + at, mask=exists, other=float("-inf"))
    masses = tl.load(summaries.masses + at, mask=exists, other=0.0)
    peak = tl.max(peaks, axis=0)
    if best_logprobs is None:
        log_mass = tl.log(tl.sum(masses * tl.exp(peaks - peak), axis=0))
    else:
        log_mass = -tl.load(best_logprobs + place)
    peak = tl.where(buffers.normalise != 0, peak, 0.0)
    log_mass = tl.where(buffers.normalise != 0, log_mass, 0.0)

    delivered = tl.load(results.data + i * results.stride + _COUNT)
    entry = (i * buffers.most_tokens + delivered + j) * _ENTRY
    ranks = tl.load(summaries.ranks + at, mask=exists, other=0)
    tl.store(buffers.words + entry, tl.sum(ranks, axis=0))

    slots = tl.arange(0, _SLOTS)[None, :]
    found = exists[:, None] & (slots < wanted)
    keys = tl.load(
        summaries.keys + at[:, None] * _MOST + slots, mask=found, other=_LOWEST
    )
    token = tl.load(verdict.token_ids + i * verdict.stride + j).to(tl.int64)
    best = tl.full((), _HIGHEST, tl.int64)
    row = tl.load(live_rows + i)
    num_named = tl.load(buffers.num_named + row)
    for column in range(tl.minimum(wanted, logits.vocab_size) + num_named + 1):
        logit = tl.load(logits.data + place * logits.stride + token).to(tl.float32)
        tl.store(buffers.words + entry + 1 + 2 * column, token)
        tl.store(buffers.floats + entry + 2 + 2 * column, logit - peak - log_mass)
        best = tl.max(tl.max(tl.where(keys < best, keys, _LOWEST), axis=1), axis=0)
        named = tl.load(buffers.named + row * _MOST_NAMED + column, column < num_named)
        token = tl.where(column < num_named, named, _LAST_ID - (best & _LAST_ID))
