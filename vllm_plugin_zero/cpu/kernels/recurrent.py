"""A short causal convolution and the gated delta rule, on paged states."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    store,
)
from vllm_plugin_zero.cpu.kernels.pointwise import sigmoid
from vllm_plugin_zero.cpu.kernels.simd import add_up
from vllm_plugin_zero.cpu.kernels.workspace import workspace

_CHANNELS = 256
_NORM_EPSILON = 1e-6


class Sequences(NamedTuple):
    starts: torch.Tensor  # [sequences + 1], in the batch's tokens.
    # Including this step's tokens. A new sequence starts from zeros.
    lengths: torch.Tensor
    blocks: torch.Tensor  # [sequences, states]. A sequence in block 0 gets zeros.
    states: int
    # With speculation: how many tokens of its last step each sequence has kept. It
    # starts from the state after those, and saves one after each token. 0 is a prefill.
    accepted: torch.Tensor | None


class Rows(NamedTuple):
    data: Any  # A tensor or None, and in a kernel a pointer.
    stride: int

    @classmethod
    def of(cls, x: torch.Tensor | None) -> "Rows":
        return cls(x, 0 if x is None else x.stride(0))


@inlined
def _span(sequences: Any, index: int) -> tuple[int, int, bool]:
    first, end = sequences.starts[index], sequences.starts[index + 1]
    return first, end, sequences.lengths[index] > end - first


@inlined
def _accepted(sequences: Any, index: int) -> Any:
    return np.int64(sequences.accepted[index]) if address_of(sequences.accepted) else 0


@kernel
def _convolve(
    start: int,
    stop: int,
    out: Pointer,
    x: Rows,
    before: Rows,
    after: Rows,
    weight: Pointer,
    bias: Pointer,
    state: Pointer,
    block_stride: int,
    tap_stride: int,
    channel_stride: int,
    sequences: Sequences,
    channels: int,
    taps: int,
    activate: int,
) -> None:
    """An item is some channels of one sequence."""
    weights = workspace((2 * taps + 1) * _CHANNELS, np.float32)
    history, sums = at(weights, taps * _CHANNELS), at(weights, 2 * taps * _CHANNELS)
    newest, parts = at(history, (taps - 1) * _CHANNELS), -(-channels // _CHANNELS)
    for item in range(start, stop):
        index, base = item // parts, item % parts * _CHANNELS
        (first, end, resumes), count = (
            _span(sequences, index),
            min(_CHANNELS, channels - base),
        )
        block, accepted = (
            sequences.blocks[index * sequences.states],
            _accepted(sequences, index),
        )
        kept = at(state, block * block_stride + base * channel_stride)
        # The saved windows overlap: the one after token n starts at tap n.
        window = at(kept, max(accepted - 1, 0) * tap_stride)
        for tap in range(taps):
            for c in range(count):
                weights[tap * _CHANNELS + c] = load(weight, (base + c) * taps + tap)
            for c in range(count if tap < taps - 1 else 0):
                old = load(window, tap * tap_stride + c * channel_stride)
                history[tap * _CHANNELS + c] = old if resumes and block else 0
        for token in range(first, end):
            source, target = (
                at(x.data, token * x.stride + base),
                at(out, token * channels + base),
            )
            for c in range(count):
                newest[c] = load(source, c)
                sums[c] = load(bias, base + c) if address_of(bias) else 0
            if address_of(before.data):
                for c in range(count):
                    # Rounded as the state will be, so that chunks change nothing.
                    store(
                        target,
                        c,
                        newest[c] * load(before.data, token * before.stride + base + c),
                    )
                    newest[c] = load(target, c)
            for tap in range(0, taps * _CHANNELS, _CHANNELS):
                for c in range(count):
                    sums[c] += weights[tap + c] * history[tap + c]
            for i in range((taps - 1) * _CHANNELS):
                history[i] = history[i + _CHANNELS]
            for c in range(count if activate else 0):
                sums[c] *= sigmoid(sums[c])
            for c in range(count if address_of(after.data) else 0):
                sums[c] *= load(after.data, token * after.stride + base + c)
            for c in range(count):
                store(target, c, sums[c] if block else np.float32(0))
            if block and (accepted or token == end - 1):
                window = at(kept, (token - first if accepted else 0) * tap_stride)
                for tap in range(taps - 1):
                    for c in range(count):
                        value = history[tap * _CHANNELS + c]
                        store(window, tap * tap_stride + c * channel_stride, value)


def convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    state: torch.Tensor,
    sequences: Sequences,
    silu: bool = False,
    before: torch.Tensor | None = None,
    after: torch.Tensor | None = None,
) -> torch.Tensor:
    """`after * conv(before * x)`. `state` is [blocks, taps - 1 + drafts, channels]."""
    (tokens, channels), count = x.shape, len(sequences.blocks)
    out, taps = torch.empty(x.shape, dtype=x.dtype), weight.shape[-1]
    _convolve[count * -(-channels // _CHANNELS), 16 * taps * _CHANNELS * tokens // count](
        out,
        Rows.of(x),
        Rows.of(before),
        Rows.of(after),
        weight,
        bias,
        state,
        *state.stride(),
        sequences,
        channels,
        taps,
        silu,
    )
    return out


class DeltaLayer(NamedTuple):
    log_decay: torch.Tensor  # [value heads]
    step_bias: torch.Tensor  # [value heads]
    norm_weight: torch.Tensor  # [value size]
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    gates_by_silu: int  # If 0, the output is gated by a sigmoid.


@inlined
def _load_unit(
    target: Pointer, source: Pointer, size: int, scale: float, squares: Pointer
) -> None:
    for i in range(size):
        target[i] = load(source, i)
        squares[i] = target[i] * target[i]
    factor = np.float32(scale / math.sqrt(add_up(squares, size) + _NORM_EPSILON))
    for i in range(size):
        target[i] *= factor


@kernel
def _delta_rule(
    start: int,
    stop: int,
    out: Pointer,
    qkv: Rows,
    gate: Rows,
    strength: Rows,
    step: Rows,
    state: Pointer,
    block_stride: int,
    sequences: Sequences,
    layer: DeltaLayer,
    epsilon: float,
) -> None:
    """An item is one value head of one sequence, whose state is [key, value]."""
    keys, values, heads = layer.key_size, layer.value_size, layer.value_heads
    memory = workspace(keys * values + 3 * keys + 3 * values, np.float32)
    query, key = at(memory, keys * values), at(memory, keys * (values + 1))
    change = at(key, keys)
    read, squares = at(change, values), at(change, 2 * values)
    for item in range(start, stop):
        index, head = divmod(item, heads)
        first, end, resumes = _span(sequences, index)
        blocks, accepted = (
            at(sequences.blocks, index * sequences.states),
            _accepted(sequences, index),
        )
        block, own = blocks[max(accepted - 1, 0)], at(state, head * keys * values)
        kept = at(own, block * block_stride)
        for i in range(keys * values):
            memory[i] = load(kept, i) if resumes and block else 0
        key_head = head // (heads // layer.key_heads)
        for token in range(first, end):
            row = at(qkv.data, token * qkv.stride)
            _load_unit(query, at(row, key_head * keys), keys, keys**-0.5, squares)
            _load_unit(
                key, at(row, (layer.key_heads + key_head) * keys), keys, 1.0, squares
            )
            value = at(row, 2 * layer.key_heads * keys + head * values)
            rate = load(step.data, token * step.stride + head) + load(
                layer.step_bias, head
            )
            softplus = rate if rate > 20 else math.log1p(math.exp(rate))
            decay = np.float32(
                math.exp(-math.exp(load(layer.log_decay, head)) * softplus)
            )
            beta = sigmoid(load(strength.data, token * strength.stride + head))

            for v in range(values):
                change[v] = read[v] = 0
            for k in range(keys):
                line, factor = at(memory, k * values), key[k]
                for v in range(values):
                    change[v] += line[v] * factor
            for v in range(values):
                change[v] = (load(value, v) - decay * change[v]) * beta
            for k in range(keys):
                line, factor, weight = at(memory, k * values), key[k], query[k]
                for v in range(values):
                    line[v] = updated = line[v] * decay + factor * change[v]
                    read[v] += updated * weight

            for v in range(values):
                squares[v] = read[v] * read[v]
            scale = np.float32(1 / math.sqrt(add_up(squares, values) / values + epsilon))
            for v in range(values):
                z = load(gate.data, token * gate.stride + head * values + v)
                opening = sigmoid(z) * (z if layer.gates_by_silu else np.float32(1))
                result = read[v] * scale * load(layer.norm_weight, v) * opening
                store(out, (token * heads + head) * values + v, result)
            if block and (accepted or token == end - 1):
                kept = at(own, blocks[token - first if accepted else 0] * block_stride)
                for i in range(keys * values):
                    store(kept, i, memory[i])


def delta_rule(
    qkv: torch.Tensor,
    gate: torch.Tensor,
    strength: torch.Tensor,
    step: torch.Tensor,
    state: torch.Tensor,
    sequences: Sequences,
    layer: DeltaLayer,
    epsilon: float,
) -> torch.Tensor:
    """The rule's output after its gated RMS norm, as [tokens, value heads * size]."""
    out, count = torch.empty(gate.shape, dtype=gate.dtype), len(sequences.blocks)
    cost = 4 * layer.key_size * layer.value_size * len(qkv) // count
    inputs = map(Rows.of, (qkv, gate, strength, step))
    _delta_rule[count * layer.value_heads, cost](
        out, *inputs, state, state.stride(0), sequences, layer, float(epsilon)
    )
    return out
