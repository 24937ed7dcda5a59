"""Top-k and top-p without a sort, and the Gumbel-max draw."""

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
    scratch,
    store,
)
from vllm_plugin_zero.cpu.kernels.simd import exp

# A drafter draws its noise at positions that the target never reaches.
_DRAFT_POSITIONS = 1 << 30
_DIGIT_BITS = 11
_DIGITS = 1 << _DIGIT_BITS


@inlined
def argmax(logits: Pointer, count: int) -> int:
    best, winner = np.float32(-np.inf), 0
    for token in range(count):
        if load(logits, token) > best:
            best, winner = load(logits, token), token
    return winner


@inlined
def noisy_argmax(logits: Pointer, count: int, divisor: np.float32, stream: int) -> int:
    best, winner = np.float32(-np.inf), 0
    for token in range(count):
        logit = load(logits, token) / divisor
        if logit == -np.inf:
            continue
        bits = random_bits(stream, token)
        # Few tokens can win, and only they pay for two logarithms.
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
    step: Pointer,
) -> None:
    for i in range(start, stop):
        row, scores = rows[i], at(logits, i * stride)
        if row < 0 or temperatures[row] == 0:
            out[i] = argmax(scores, vocab_size)
            continue
        seed = seeds[row]
        if address_of(cache):
            seed ^= np.int64(step[0]) << 32
            kept = at(
                cache, row * cache_row_stride + np.int64(step[0]) * cache_step_stride
            )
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
    logits: Pointer, weights: Pointer, count: int, budget: float, bins: Pointer
) -> None:
    """Mask all but the best logits whose weights first add up to `budget`.

    A radix selection finds the last rank kept. Among ties, lower ids stay.
    """
    cut, known = 0, 33
    while known:
        shift = known - _DIGIT_BITS
        for digit in range(_DIGITS):
            bins[digit] = 0
        for i in range(count):
            if weights[i] > 0 and _rank(logits[i]) >> known == cut:
                bins[(_rank(logits[i]) >> shift) % _DIGITS] += weights[i]
        chosen = -1
        for digit in range(_DIGITS):
            if bins[digit] > 0:
                if chosen >= 0:
                    budget -= bins[chosen]
                chosen = digit
                if bins[digit] >= budget:
                    break
        cut, known = cut * _DIGITS + max(chosen, 0), shift
    for i in range(count):
        rank = _rank(logits[i])
        if rank == cut and budget > 0:
            budget -= weights[i]
        elif rank >= cut:
            logits[i] = -np.inf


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
    weights, bins = scratch(vocab_size, np.float32), scratch(_DIGITS, np.float64)
    for row in range(start, stop):
        scores = at(logits, row * stride)
        if address_of(top_k) and top_k[row] < vocab_size:
            for i in range(vocab_size):
                weights[i] = 1
            _keep_best(scores, weights, vocab_size, np.float64(top_k[row]), bins)
        if address_of(top_p) and top_p[row] < 1:
            peak, mass = scores[argmax(scores, vocab_size)], 0.0
            for i in range(vocab_size):
                weights[i] = exp(scores[i] - peak)
            for i in range(vocab_size):
                mass += weights[i]
            # A top_p that underflowed to zero still keeps the best token.
            _keep_best(scores, weights, vocab_size, max(top_p[row] * mass, 0.5), bins)


def truncate(
    logits: torch.Tensor, top_k: torch.Tensor | None, top_p: torch.Tensor | None
) -> torch.Tensor:
    """Set the float32 logits outside each row's top-k, then top-p, to -inf."""
    logits = as_rows(logits)
    rows, vocab_size = logits.shape
    _truncate[rows, 64 * vocab_size](logits, logits.stride(0), vocab_size, top_k, top_p)
    return logits
