"""Numba kernels for `stages/drafters/text.py`, and for the verification of its drafts."""

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at, scratch
from vllm_plugin_zero.executor.buffers import RequestTensors, Verdict
from vllm_plugin_zero.stages.drafters.text import (
    CHECK_SHIFT,
    PLACE_BITS,
    REACH,
    SHARED_LENGTHS,
    SLOT_BITS,
    Shared,
    Text,
)


def allocate_copy(rows: int, searched: int, device: torch.device) -> torch.Tensor:
    """vLLM's own text is in this device's memory."""
    return torch.empty(0, dtype=torch.int32, device=device)


def propose(
    rows: torch.Tensor, requests: RequestTensors, text: Text, shared: Shared
) -> None:
    _propose[len(rows), 4 * text.searched](rows, requests, text, shared)


@inlined
def _most_alike(tokens: Pointer, length: int, tail: Pointer) -> int:
    """The best place's score, above its position. `tail` is the end, reversed."""
    best = np.int32(0)
    for place in range(1, min(REACH, length)):
        score = np.int32(place)
        for back in range(place):
            score |= np.int32(tokens[place - 1 - back] == tail[back]) << 30 - back
        best = max(best, np.int32(score))
    for first in range(length - REACH):  # Has no branch, so that it is vectorised.
        score = np.int32(first + REACH)
        for ahead in range(REACH):
            same = np.int32(tokens[first + ahead] == tail[REACH - 1 - ahead])
            score = np.int32(score | same << PLACE_BITS + ahead)
        best = max(best, score)
    return int(best)


@inlined
def _entry(hashed: int, slots: int) -> tuple[int, int]:
    return hashed >> 64 - SLOT_BITS & slots - 1, hashed >> CHECK_SHIFT & 0x7FFFFFFF


@inlined
def _look_up(shared: Shared, row: int, tail: Pointer) -> tuple[int, int]:
    """The length of the longest shared match, and the token that followed it."""
    hashed, longest, token = shared.salts[row], 0, -1
    for back in range(REACH):
        hashed += (tail[back] + 1) * shared.factors[back]
        if tail[back] >= 0 and SHARED_LENGTHS >> back & 1:
            slot, check = _entry(hashed, shared.slots)
            if shared.table[slot] >> 32 == check:
                longest, token = back + 1, shared.table[slot] & 0x7FFFFFFF
    return longest, token


@kernel
def _propose(
    start: int,
    stop: int,
    rows: Pointer,
    requests: RequestTensors,
    text: Text,
    shared: Shared,
) -> None:
    tail = scratch(REACH, np.int32)
    for i in range(start, stop):
        row = rows[i]
        if row < 0 or text.known[row] == requests.total_len[row]:
            continue
        text.known[row] = end = requests.total_len[row]
        length = min(end, text.searched)
        tokens = at(requests.token_ids, row * requests.max_model_len + end - length)
        for back in range(REACH):
            tail[back] = tokens[length - 1 - back] if back < length else -1
        best = _most_alike(tokens, length, tail)
        place, matched = best & (1 << PLACE_BITS) - 1, 0
        while matched < REACH and best >> 30 - matched & 1:
            matched += 1

        follows, count = best >> PLACE_BITS > 0, 0
        text.matches[row] = matched
        for j in range(requests.num_drafts):
            # A match that reaches the end goes on with its own drafts.
            token = tokens[place + j % (length - place)] if follows else -1
            if shared.slots:
                longest, theirs = _look_up(shared, row, tail)
                if longest > (matched + j if follows else 0):
                    follows, token = follows and token == theirs, theirs
                    if j == 0:
                        text.matches[row] = longest
            # An image's placeholder may lie outside the vocabulary.
            if count < j or token >= requests.vocab_size:
                token = -1
            requests.draft_tokens[row * requests.num_drafts + j] = token
            count += token >= 0
            for back in range(REACH - 1, 0, -1):
                tail[back] = tail[back - 1]
            tail[0] = token
        text.lens[row] = count


@kernel
def share(
    start: int,
    stop: int,
    rows: Pointer,
    requests: RequestTensors,
    text: Text,
    shared: Shared,
    prompt_len: Pointer,
    clears: int,
) -> None:
    for i in range(start, stop):
        row = rows[i]
        if row < 0:
            continue
        tokens = at(requests.token_ids, row * requests.max_model_len)
        for place in range(
            max(text.known[row], prompt_len[row]), requests.total_len[row]
        ):
            hashed = shared.salts[row]
            for back in range(min(REACH, place)):
                hashed += (tokens[place - 1 - back] + 1) * shared.factors[back]
                if SHARED_LENGTHS >> back & 1:
                    slot, check = _entry(hashed, shared.slots)
                    entry = max(shared.table[slot], check << 32 | tokens[place])
                    shared.table[slot] = 0 if clears else entry


@kernel
def count_accepted(start: int, stop: int, candidates: Pointer, verdict: Verdict) -> None:
    for i in range(start, stop):
        first, kept = i * verdict.stride, 1
        while (
            kept < verdict.stride
            and verdict.token_ids[first + kept - 1] == candidates[first + kept]
        ):
            kept += 1
        verdict.lens[i] = kept
