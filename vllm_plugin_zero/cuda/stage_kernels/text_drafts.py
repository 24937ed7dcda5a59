"""Triton kernels for `stages/drafters/text.py`, and to verify its drafts."""

import torch
import triton
import triton.language as tl

from vllm_plugin_zero.cuda.stage_kernels import one_warp
from vllm_plugin_zero.executor.buffers import RequestTensors, Verdict
from vllm_plugin_zero.stages.drafters import text as layout
from vllm_plugin_zero.stages.drafters.text import Shared, Text

_REACH = tl.constexpr(layout.REACH)
_PLACE_BITS = tl.constexpr(layout.PLACE_BITS)
_SHARED_LENGTHS = tl.constexpr(layout.SHARED_LENGTHS)
_SLOT_BITS = tl.constexpr(layout.SLOT_BITS)
_CHECK_SHIFT = tl.constexpr(layout.CHECK_SHIFT)
_MOST_PLACES = 1024  # That are scored at once.


def allocate_copy(rows: int, searched: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(rows, searched, dtype=torch.int32, device=device)


def propose(
    rows: torch.Tensor, requests: RequestTensors, text: Text, shared: Shared
) -> None:
    block = min(text.searched, _MOST_PLACES)
    _propose[(len(rows),)](
        rows, requests, text, shared, shared.slots > 0, block, num_warps=block // 256 or 1
    )


@triton.jit
def _entries(shared: Shared, row: tl.tensor, tail: tl.tensor) -> tuple[tl.tensor, ...]:
    """For each length of `tail`: whether the table holds it, its slot and its check."""
    back = tl.arange(0, _REACH)
    terms = (tail + 1).to(tl.int64) * tl.load(shared.factors + back)
    hashed = tl.load(shared.salts + row) + tl.cumsum(terms, axis=0)
    held = (tail >= 0) & ((_SHARED_LENGTHS >> back) & 1 != 0)
    slots = shared.table + ((hashed >> (64 - _SLOT_BITS)) & (shared.slots - 1))
    return held, slots, (hashed >> _CHECK_SHIFT) & 0x7FFFFFFF


@triton.jit
def _propose(
    rows: tl.tensor,
    requests: RequestTensors,
    text: Text,
    shared: Shared,
    SHARES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    if row < 0:
        return
    known, end = tl.load(text.known + row), tl.load(requests.total_len + row)
    if known == end:
        return
    ring, wrap = text.copy + row * text.searched, text.searched - 1
    base, lanes = tl.maximum(end - text.searched, 0), tl.arange(0, BLOCK)
    history = requests.token_ids + row * requests.max_model_len
    for first in range(tl.maximum(known, base), end, BLOCK):
        new = first + lanes
        tl.store(ring + (new & wrap), tl.load(history + new, mask=new < end), new < end)
    tl.debug_barrier()
    tl.store(text.known + row, end)

    scores = tl.zeros((BLOCK,), tl.int32)
    for first in range(base, end, BLOCK):
        places = first + lanes
        score = places - base
        for k in tl.static_range(_REACH):
            before = tl.load(ring + ((places - 1 - k) & wrap))
            same = before == tl.load(ring + ((end - 1 - k) & wrap))
            score |= (same & (places - k > base)).to(tl.int32) << (30 - k)
        scores = tl.maximum(scores, tl.where(places < end, score, 0))
    best, back = tl.max(scores, axis=0), tl.arange(0, _REACH)
    place = base + (best & ((1 << _PLACE_BITS) - 1))
    matched = tl.min(tl.where((best >> (30 - back)) & 1 == 0, back, _REACH), axis=0)

    tail = tl.load(ring + ((end - 1 - back) & wrap), mask=end - back > base, other=-1)
    follows, count, match = (best >> _PLACE_BITS) > 0, 0, matched
    for j in range(requests.num_drafts):
        # A match that reaches the end goes on with its own drafts.
        source = ring + ((place + j % (end - place)) & wrap)
        token = tl.load(source, mask=follows, other=-1)
        if SHARES:
            held, slots, checks = _entries(shared, row, tail)
            entries = tl.load(slots, mask=held, other=-1)
            found = ((back + 1).to(tl.int64) << 32) | (entries & 0x7FFFFFFF)
            found = tl.max(tl.where(entries >> 32 == checks, found, 0), axis=0)
            longest, theirs = (found >> 32).to(tl.int32), found.to(tl.int32)
            wins = longest > tl.where(follows, matched + j, 0)
            follows &= ~wins | (token == theirs)
            token = tl.where(wins, theirs, token)
            match = tl.where(wins & (j == 0), longest, match)
        # An image's placeholder may lie outside the vocabulary.
        token = tl.where((count < j) | (token >= requests.vocab_size), -1, token)
        tl.store(requests.draft_tokens + row * requests.num_drafts + j, token)
        count += (token >= 0).to(tl.int32)
        if SHARES:
            moved = tl.sum(tl.where(back[:, None] == back + 1, tail, 0), axis=1)
            tail = tl.where(back == 0, token, moved)
    tl.store(text.lens + row, count)
    tl.store(text.matches + row, match)


@one_warp()
@triton.jit
def share(
    rows: tl.tensor,
    requests: RequestTensors,
    text: Text,
    shared: Shared,
    prompt_len: tl.tensor,
    CLEARS: tl.constexpr,
) -> None:
    row = tl.load(rows + tl.program_id(0))
    if row < 0:
        return
    history = requests.token_ids + row * requests.max_model_len
    back = tl.arange(0, _REACH)
    first = tl.maximum(tl.load(text.known + row), tl.load(prompt_len + row))
    for place in range(first, tl.load(requests.total_len + row)):
        tail = tl.load(history + place - 1 - back, mask=back < place, other=-1)
        held, slots, checks = _entries(shared, row, tail)
        if CLEARS:
            tl.store(slots, 0, mask=held)
        else:
            tl.atomic_max(slots, (checks << 32) | tl.load(history + place), mask=held)


@one_warp(lanes="verdict.stride")
@triton.jit
def count_accepted(candidates: tl.tensor, verdict: Verdict, BLOCK: tl.constexpr) -> None:
    i, j = tl.program_id(0), tl.arange(0, BLOCK)
    places, has_draft = i * verdict.stride + j, j + 1 < verdict.stride
    drawn = tl.load(verdict.token_ids + places, mask=has_draft, other=0)
    drafts = tl.load(candidates + places + 1, mask=has_draft, other=-1)
    tl.store(verdict.lens + i, 1 + tl.min(tl.where(drawn == drafts, BLOCK, j), axis=0))
