"""Top-k and top-p without a sort, and the Gumbel-max draw."""

from typing import Any

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import as_rows, kernel
from vllm_plugin_zero.cpu.kernels.noise import (
    gumbel,
    gumbel_ceiling,
    noise_stream,
    random_bits,
)
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    pointer_to,
    scratch,
    store,
)
from vllm_plugin_zero.cpu.kernels.simd import add_up, exp, largest
from vllm_plugin_zero.cpu.kernels.workspace import workspace

# A drafter draws its noise at positions that the target never reaches.
_DRAFT_POSITIONS = 1 << 30
_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS
# Logits that one vector pass summarises, so that most need no closer look.
_CHUNK = 128
# Null pointers of the limits' own types, so that one compiled version serves all.
_NO_TOP_K = torch.empty(0, dtype=torch.int32, device="cpu")
_NO_TOP_P = torch.empty(0, dtype=torch.float32, device="cpu")


@inlined
def argmax(logits: Pointer, count: int) -> int:
    best, winner = np.float32(-np.inf), 0
    for first in range(0, count, _CHUNK):
        peak = largest(at(logits, first), min(_CHUNK, count - first))
        if peak > best:
            best, winner = peak, first
    while load(logits, winner) != best and best > -np.inf:
        winner += 1
    return winner


@inlined
def apply_mask(logits: Pointer, count: int, mask: Pointer, words: int) -> None:
    """Set to -inf each logit whose bit is 0, or lies beyond the mask's int32 `words`."""
    for word in range((count + 31) >> 5):
        allowed, group = mask[word] if word < words else 0, at(logits, word << 5)
        if allowed == 0 and (word + 1) << 5 <= count:
            for bit in range(32):
                store(group, bit, -np.inf)
        elif allowed != -1:
            for bit in range(min(32, count - (word << 5))):
                if not allowed >> bit & 1:
                    store(group, bit, -np.inf)


@inlined
def noisy_argmax(logits: Pointer, count: int, divisor: np.float32, stream: int) -> int:
    best, winner = np.float32(-np.inf), 0
    for first in range(0, count, _CHUNK):
        stop = min(first + _CHUNK, count)
        peak = largest(at(logits, first), stop - first) / divisor
        if peak == -np.inf:
            continue
        # The smaller the bits, the larger the noise. Few tokens can win, and only
        # they pay for two logarithms.
        least = np.uint32(0xFFFFFFFF)
        for token in range(first, stop):
            least = min(least, np.uint32(random_bits(stream, token)))
        if peak + gumbel_ceiling(least) <= best:
            continue
        for token in range(first, stop):
            logit, bits = load(logits, token) / divisor, random_bits(stream, token)
            if logit + gumbel_ceiling(bits) > best and logit + gumbel(bits) > best:
                best, winner = logit + gumbel(bits), token
    return winner


@kernel
def _draw(
    start: int,
    stop: int,
    out: Pointer,
    logits: Pointer,
    stride: int,
    vocab_size: int,
    rows: Pointer,
    temperatures: Pointer,
    seeds: Pointer,
    positions: Pointer,
    apply_temperature: int,
    position_offset: int,
    cache: Pointer,
    cache_row_stride: int,
    cache_step_stride: int,
    steps: Pointer,
    steps_stride: int,
) -> None:
    for i in range(start, stop):
        row, scores = rows[i], at(logits, i * stride)
        if row < 0 or temperatures[row] == 0:
            out[i] = argmax(scores, vocab_size)
            continue
        seed = seeds[row]
        if address_of(cache):
            step = np.int64(steps[i * steps_stride])
            seed ^= step << 32
            kept = at(cache, row * cache_row_stride + step * cache_step_stride)
            for token in range(vocab_size):
                store(kept, token, load(scores, token))
        divisor = temperatures[row] if apply_temperature else np.float32(1)
        stream = noise_stream(seed, positions[i] + position_offset)
        out[i] = noisy_argmax(scores, vocab_size, divisor, stream)


def draw(
    logits: torch.Tensor,
    rows: torch.Tensor,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    apply_temperature: bool,
    drafting: bool = False,
    cache: torch.Tensor | None = None,
    step: torch.Tensor | None = None,
) -> torch.Tensor:
    """One token for each row of `logits`; `rows` indexes temperatures and seeds.

    A drafter's sampled rows leave their logits in `cache[row, step]` to be verified.
    `step` is one number, or one for each row.
    """
    logits = as_rows(logits)
    count, vocab_size = logits.shape
    out = torch.empty(count, dtype=torch.int64)
    _draw[count, 16 * vocab_size](
        out,
        logits,
        logits.stride(0),
        vocab_size,
        rows.contiguous(),
        temperatures,
        seeds,
        positions.contiguous(),
        apply_temperature,
        _DRAFT_POSITIONS if drafting else 0,
        cache,
        *((0, 0) if cache is None else cache.stride()[:2]),
        step,
        step.stride(0) if step is not None and step.dim() else 0,
    )
    return out


@kernel
def _pick_best(
    start: int, stop: int, out: Pointer, logits: Pointer, stride: int, vocab_size: int
) -> None:
    for i in range(start, stop):
        out[i] = argmax(at(logits, i * stride), vocab_size)


def pick_best(logits: torch.Tensor) -> torch.Tensor:
    """The first largest logit of each row, ignoring NaN."""
    out = torch.empty(logits.shape[:-1], dtype=torch.int64)
    logits = as_rows(logits)
    count, vocab_size = logits.shape
    _pick_best[count, 8 * vocab_size](out, logits, logits.stride(0), vocab_size)
    return out


@inlined
def _rank(logit: np.float32) -> np.int64:
    """A 32-bit integer that is smaller the larger `logit` is."""
    bits = np.int64(np.float32(logit + np.float32(0)).view(np.uint32))
    return bits if bits >> 31 else 0x7FFFFFFF - bits


@inlined
def _keep_best(
    logits: Pointer, count: int, budget: float, floor: float, work: Any
) -> None:
    """Mask all but the best logits whose weights first add up to `budget`.

    A radix selection among the weights above `floor` finds the last rank kept.
    Among ties, lower ids stay.
    """
    weights, ids, bins = work
    left = 0
    for first in range(0, count, _CHUNK):
        stop = min(first + _CHUNK, count)
        if largest(at(weights, first), stop - first) > floor:
            for i in range(first, stop):
                ids[left] = i
                left += weights[i] > floor
    if not left:  # The row is all NaN or -inf.
        return
    for shift in range(2 * _DIGIT_BITS, -1, -_DIGIT_BITS):
        for digit in range(_DIGITS):
            bins[digit] = 0
        for j in range(left):
            bins[_rank(logits[ids[j]]) >> shift & _DIGITS - 1] += weights[ids[j]]
        chosen = -1
        for digit in range(_DIGITS):
            if bins[digit] > 0:
                if chosen >= 0:
                    budget -= bins[chosen]
                chosen = digit
                if bins[digit] >= budget:
                    break
        tied = 0
        for j in range(left):
            ids[tied] = i = ids[j]
            tied += _rank(logits[i]) >> shift & _DIGITS - 1 == chosen
        left = tied
    cut = logits[ids[0]]
    for i in range(count):
        logits[i] = logits[i] if logits[i] >= cut else np.float32(-np.inf)
    for j in range(left):
        if budget <= 0:
            logits[ids[j]] = -np.inf
        budget -= weights[ids[j]]


@kernel
def _truncate(
    start: int,
    stop: int,
    logits: Pointer,
    stride: int,
    vocab_size: int,
    top_k: Pointer,
    top_p: Pointer,
) -> None:
    weights = workspace(2 * vocab_size, np.float32)
    ids = pointer_to(address_of(at(weights, vocab_size)), np.int32)
    work = weights, ids, scratch(_DIGITS, np.float64)
    for row in range(start, stop):
        scores = at(logits, row * stride)
        if address_of(top_k) and top_k[row] < vocab_size:
            for i in range(vocab_size):
                weights[i] = scores[i] > -np.inf
            _keep_best(scores, vocab_size, np.float64(top_k[row]), 0.0, work)
        if address_of(top_p) and top_p[row] < 1:
            peak, mass = largest(scores, vocab_size), 0.0
            for i in range(vocab_size):
                weights[i] = exp(scores[i] - peak)
            for first in range(0, vocab_size, _CHUNK):
                mass += add_up(at(weights, first), min(_CHUNK, vocab_size - first))
            # All the weights below this together hold less than is to be dropped.
            floor = 0.5 * (1 - top_p[row]) * mass / vocab_size
            # A top_p that underflowed to zero still keeps the best token.
            _keep_best(scores, vocab_size, max(top_p[row] * mass, 0.5), floor, work)


def truncate(
    logits: torch.Tensor, top_k: torch.Tensor | None, top_p: torch.Tensor | None
) -> torch.Tensor:
    """Set the float32 logits outside each row's top-k, then top-p, to -inf."""
    logits = as_rows(logits)
    rows, vocab_size = logits.shape
    top_k = _NO_TOP_K if top_k is None else top_k
    top_p = _NO_TOP_P if top_p is None else top_p
    _truncate[rows, 64 * vocab_size](logits, logits.stride(0), vocab_size, top_k, top_p)
    return logits
