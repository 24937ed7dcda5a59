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
) -> None:
    target = workspace(2 * vocab_size, np.float32)
    draft, one = at(target, vocab_size), np.float32(1)
    for i in range(start, stop):
        row, first, last = rows[i], first_logits[i], first_logits[i + 1] - 1
        temperature, seed = temperatures[row], seeds[row]
        for logit in range(first, last + 1):
            scores, step = at(logits, logit * stride), logit - first
            proposed = candidates[logit + 1] if logit < last else -1
            stream = noise_stream(seed, positions[logit])
            if temperature == 0:
                token = argmax(scores, vocab_size)
            elif proposed < 0:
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
                if target[token] <= uniform(seed, positions[logit]) * draft[token]:
                    # Draw from the mass that the target has and the draft lacks.
                    for j in range(vocab_size):
                        excess = target[j] - draft[j]
                        target[j] = math.log(excess) if excess > 0 else -np.inf
                    token, proposed = noisy_argmax(target, vocab_size, one, stream), -1
            sampled[i * sampled_stride + step], num_sampled[i] = token, step + 1
            if token != proposed:
                break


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
    )
    return sampled, num_sampled
