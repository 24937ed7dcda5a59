"""Rejection sampling: keeps the drafts that the target itself would have drawn."""

import math

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.noise import noise_stream, uniform
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, address_of, at, load
from vllm_plugin_zero.cpu.kernels.sampling import argmax, noisy_argmax
from vllm_plugin_zero.cpu.kernels.simd import exp
from vllm_plugin_zero.cpu.kernels.workspace import workspace


@inlined
def _softmax(out: Pointer, logits: Pointer, count: int, divisor: np.float32) -> None:
    peak, mass = load(logits, argmax(logits, count)) / divisor, 0.0
    for i in range(count):
        out[i] = exp(load(logits, i) / divisor - peak)
    for i in range(count):
        mass += out[i]
    for i in range(count):
        out[i] *= np.float32(1 / mass)


@inlined
def _draw_excess(target: Pointer, draft: Pointer, count: int, stream: int) -> int:
    """From the mass that the target has and the draft lacks. Overwrites `target`."""
    for j in range(count):
        excess = target[j] - draft[j]
        target[j] = math.log(excess) if excess > 0 else -np.inf
    return noisy_argmax(target, count, np.float32(1), stream)


@inlined
def _block_chance(target: Pointer, draft: Pointer, count: int, ratio: float) -> float:
    """The chance that the drafts so far are kept, given that no later draft is.

    `ratio` is their probability under the target over that under the draft, at most 1.
    Scales `target` by it.
    """
    excess = 0.0
    for j in range(count):
        target[j] *= np.float32(ratio)
        excess += max(target[j] - draft[j], 0)
    return excess / (excess + 1 - ratio) if ratio < 1 else 1.0


@kernel
def _verify(
    start: int,
    stop: int,
    sampled: Pointer,
    sampled_stride: int,
    num_sampled: Pointer,
    logits: Pointer,
    stride: int,
    vocab_size: int,
    draft_logits: Pointer,
    draft_row_stride: int,
    draft_step_stride: int,
    draft_vocab_size: int,
    candidates: Pointer,
    first_logits: Pointer,
    positions: Pointer,
    rows: Pointer,
    temperatures: Pointer,
    draft_temperatures: Pointer,
    seeds: Pointer,
    as_block: int,
) -> None:
    target = workspace(2 * vocab_size, np.float32)
    draft, one = at(target, vocab_size), np.float32(1)
    for i in range(start, stop):
        row, first, last = rows[i], first_logits[i], first_logits[i + 1] - 1
        temperature, seed = temperatures[row], seeds[row]
        # For block verification: its ratio, and the draw that decides on the last draft.
        ratio, luck, out = 1.0, np.float32(0), at(sampled, i * sampled_stride)
        for logit in range(first, last + 1):
            scores, step = at(logits, logit * stride), logit - first
            proposed = candidates[logit + 1] if logit < last else -1
            stream = noise_stream(seed, positions[logit])
            if temperature == 0:
                token = argmax(scores, vocab_size)
            elif proposed < 0:
                if luck > ratio:
                    break
                token = noisy_argmax(scores, vocab_size, one, stream)
            else:
                _softmax(target, scores, vocab_size, one)
                if address_of(draft_logits):
                    own = at(
                        draft_logits, row * draft_row_stride + step * draft_step_stride
                    )
                    _softmax(draft, own, draft_vocab_size, draft_temperatures[row])
                    for j in range(draft_vocab_size, vocab_size):
                        draft[j] = 0
                else:  # A greedy draft put all its mass on one token.
                    for j in range(vocab_size):
                        draft[j] = j == proposed
                token = proposed
                if as_block:  # A later step that passes overrules this one's ending.
                    following = min(ratio * target[token] / draft[token], 1.0)
                    if luck <= _block_chance(target, draft, vocab_size, ratio):
                        out[step] = _draw_excess(target, draft, vocab_size, stream)
                        num_sampled[i] = step + 1
                    ratio, luck = following, uniform(seed ^ step << 32, positions[logit])
                    continue
                if target[token] <= uniform(seed, positions[logit]) * draft[token]:
                    token, proposed = _draw_excess(target, draft, vocab_size, stream), -1
            out[step], num_sampled[i] = token, step + 1
            if token != proposed:
                break
        for step in range(num_sampled[i] - 1):
            out[step] = candidates[first + step + 1]


def verify(
    logits: torch.Tensor,
    draft_logits: torch.Tensor | None,
    candidates: torch.Tensor,
    first_logits: torch.Tensor,
    positions: torch.Tensor,
    rows: torch.Tensor,
    temperatures: torch.Tensor,
    draft_temperatures: torch.Tensor,
    seeds: torch.Tensor,
    num_drafts: int,
    as_block: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each request's accepted drafts plus one sampled token, and their number.

    `logits` are already divided by the temperature, and `draft_logits`, which are
    [request row, step, vocabulary], are not. `candidates` are the scored tokens.
    """
    requests, vocab_size = first_logits.shape[0] - 1, logits.shape[1]
    sampled = torch.empty((requests, num_drafts + 1), dtype=torch.int64)
    num_sampled = torch.empty(requests, dtype=torch.int32)
    draft_layout: tuple[int, ...] = (0, 0, 0)
    if draft_logits is not None:
        draft_layout = *draft_logits.stride()[:2], min(vocab_size, draft_logits.shape[2])
    _verify[requests, 32 * vocab_size](
        sampled,
        num_drafts + 1,
        num_sampled,
        logits,
        logits.stride(0),
        vocab_size,
        draft_logits,
        *draft_layout,
        candidates,
        first_logits,
        positions,
        rows,
        temperatures,
        draft_temperatures,
        seeds,
        as_block,
    )
    return sampled, num_sampled
