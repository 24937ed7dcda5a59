"""Kernels that work on one row at a time: embedding, norm, rotary, activations."""

import math

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import as_rows, kernel
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    address_of,
    at,
    load,
    store,
)
from vllm_plugin_zero.cpu.kernels.results import new_result
from vllm_plugin_zero.cpu.kernels.simd import add_up, exp
from vllm_plugin_zero.cpu.kernels.workspace import workspace

_GELU_SCALE = np.float32(2 * math.sqrt(2 / math.pi))
# Abramowitz and Stegun's formula 7.1.26, which gives erfc within 1.5e-7.
_ERFC_RATE = np.float32(0.3275911 / math.sqrt(2))
_ERFC_TERMS = tuple(
    map(np.float32, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592))
)


@kernel
def _convert(
    start: int, stop: int, out: Pointer, x: Pointer, stride: int, width: int
) -> None:
    for row in range(start, stop):
        for i in range(width):
            store(out, row * width + i, load(x, row * stride + i))


def copy_rows(out: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Into a dense matrix, from one whose rows are dense."""
    rows, width = x.shape
    _convert[rows, 2 * width](out, x, x.stride(0), width)
    return out


def to_float32(x: torch.Tensor) -> torch.Tensor:
    return copy_rows(new_result(x.shape, torch.float32), x)


@kernel
def _embed(
    start: int,
    stop: int,
    out: Pointer,
    ids: Pointer,
    table: Pointer,
    stride: int,
    entries: int,
    width: int,
) -> None:
    for row in range(start, stop):
        # An empty draft slot holds -1; its row is never used.
        source = at(table, min(max(ids[row], 0), entries - 1) * stride)
        for i in range(width):
            out[row * width + i] = source[i]


def embed(ids: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    entries, width = table.shape
    out = torch.empty((*ids.shape, width), dtype=table.dtype)
    _embed[ids.numel(), 2 * width](
        out, ids.contiguous(), table, table.stride(0), entries, width
    )
    return out


@kernel
def _rms_norm(
    start: int,
    stop: int,
    out: Pointer,
    new_residual: Pointer,
    x: Pointer,
    token_stride: int,
    heads: int,
    head_stride: int,
    residual: Pointer,
    weight: Pointer,
    width: int,
    epsilon: float,
    offset: float,
) -> None:
    values = workspace(2 * width, np.float32)
    squares = at(values, width)
    for row in range(start, stop):
        source = at(x, row // heads * token_stride + row % heads * head_stride)
        for i in range(width):
            values[i] = load(source, i)
        if address_of(residual):
            for i in range(width):
                values[i] += load(residual, row * width + i)
                store(new_residual, row * width + i, values[i])
        for i in range(width):
            squares[i] = values[i] * values[i]
        scale = np.float32(1 / math.sqrt(add_up(squares, width) / width + epsilon))
        for i in range(width):
            store(
                out,
                row * width + i,
                values[i] * scale * (load(weight, i) + np.float32(offset)),
            )


def rms_norm(
    weight: torch.Tensor,
    epsilon: float,
    x: torch.Tensor,
    residual: torch.Tensor | None = None,
    offset: float = 0.0,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Normalise `x + residual`, and scale it by `weight + offset`.

    Returns the result and that sum, if there is one.
    """
    out = new_result(x.shape, x.dtype)
    new_residual = None
    if residual is not None:
        residual = residual.contiguous()
        new_residual = new_result(x.shape, x.dtype)
    if x.dim() == 3 and x.stride(2) == 1:  # Heads that are a slice of a projection.
        layout = x.stride(0), x.shape[1], x.stride(1)
    else:
        x = as_rows(x)
        layout = x.stride(0), 1, 0
    width = x.shape[-1]
    _rms_norm[x.numel() // width, 32 * width](
        out, new_residual, x, *layout, residual, weight, width, float(epsilon), offset
    )
    return out, new_residual


@inlined
def _rotate_pairs(
    head: Pointer, angles: Pointer, pairs: int, step: int, partner: int
) -> None:
    for i in range(pairs):
        cos, sin = load(angles, i), load(angles, pairs + i)
        first, second = load(head, i * step), load(head, i * step + partner)
        store(head, i * step, first * cos - second * sin)
        store(head, i * step + partner, second * cos + first * sin)


@kernel
def _rotate(
    start: int,
    stop: int,
    x: Pointer,
    token_stride: int,
    heads: int,
    head_stride: int,
    positions: Pointer,
    cos_sin: Pointer,
    last_position: int,
    pairs: int,
    split_in_halves: int,
) -> None:
    for token in range(start, stop):
        # Only padding and drafts can lie outside the table: start-up refuses a
        # `max_model_len` beyond it.
        angles = at(cos_sin, min(max(positions[token], 0), last_position) * 2 * pairs)
        for index in range(heads):
            head = at(x, token * token_stride + index * head_stride)
            if split_in_halves:
                _rotate_pairs(head, angles, pairs, 1, pairs)
            else:
                _rotate_pairs(head, angles, pairs, 2, 1)


def rotate(
    x: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    head_size: int,
    neox_style: bool,
) -> None:
    """Apply rotary embedding in place to [tokens, heads * size] or its 3-D view."""
    if x.stride(-1) != 1 or x.dim() > 3 or positions.shape != x.shape[:1]:
        raise ValueError(f"cannot rotate {tuple(x.shape)} by {tuple(positions.shape)}")
    if x.dim() == 2:
        heads, head_stride = x.shape[1] // head_size, head_size
    else:
        heads, head_stride = x.shape[1], x.stride(1)
    known_positions, rotary_size = cos_sin.shape
    _rotate[x.shape[0], 8 * heads * rotary_size](
        x,
        x.stride(0),
        heads,
        head_stride,
        positions.contiguous(),
        cos_sin,
        known_positions - 1,
        rotary_size // 2,
        neox_style,
    )


@inlined
def sigmoid(x: np.float32) -> np.float32:
    return np.float32(1) / (np.float32(1) + exp(-x))


@kernel
def _silu_and_mul(
    start: int, stop: int, out: Pointer, x: Pointer, stride: int, width: int
) -> None:
    # Two short loops keep their constants in registers, and overlap more iterations.
    powers = workspace(width, np.float32)
    for row in range(start, stop):
        gate, up = at(x, row * stride), at(x, row * stride + width)
        for i in range(width):
            powers[i] = exp(-load(gate, i))
        for i in range(width):
            value = load(gate, i) * load(up, i) / (np.float32(1) + powers[i])
            store(out, row * width + i, value)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    """SiLU of the first half of the last dimension, times the second half."""
    width = x.shape[-1] // 2
    out = new_result((*x.shape[:-1], width), x.dtype)
    x = as_rows(x)
    _silu_and_mul[x.shape[0], 24 * width](out, x, x.stride(0), width)
    return out


@inlined
def _gelu(value: np.float32) -> np.float32:
    cubic = value + np.float32(0.044715) * value * value * value
    return value * sigmoid(_GELU_SCALE * cubic)  # (1 + tanh(z)) / 2 is sigmoid(2 z).


@kernel
def _gelu_tanh(
    start: int, stop: int, out: Pointer, x: Pointer, stride: int, width: int, gated: int
) -> None:
    for row in range(start, stop):
        source, target = at(x, row * stride), at(out, row * width)
        if gated:
            for i in range(width):
                store(target, i, _gelu(load(source, i)) * load(source, width + i))
        else:
            for i in range(width):
                store(target, i, _gelu(load(source, i)))


def gelu_tanh(x: torch.Tensor, gated: bool = False) -> torch.Tensor:
    """If `gated`, of the first half of the last dimension, times the second half."""
    width = x.shape[-1] // (1 + gated)
    out = new_result((*x.shape[:-1], width), x.dtype)
    x = as_rows(x)
    _gelu_tanh[x.shape[0], 24 * width](out, x, x.stride(0), width, gated)
    return out


@kernel
def _gelu_erf(
    start: int, stop: int, out: Pointer, x: Pointer, stride: int, width: int
) -> None:
    """`math.erf` would not vectorise."""
    (a, b, c, d, e), one, half = _ERFC_TERMS, np.float32(1), np.float32(0.5)
    for row in range(start, stop):
        source, target = at(x, row * stride), at(out, row * width)
        for i in range(width):
            value = load(source, i)
            t = one / (one + _ERFC_RATE * abs(value))
            series = ((((a * t + b) * t + c) * t + d) * t + e) * t
            tail = half * series * exp(-half * value * value)
            store(target, i, value * (tail if value < 0 else one - tail))


def gelu(x: torch.Tensor) -> torch.Tensor:
    out, x = new_result(x.shape, x.dtype), as_rows(x)
    _gelu_erf[x.shape[0], 24 * x.shape[1]](out, x, x.stride(0), x.shape[1])
    return out


@kernel
def _mix_angles(
    start: int,
    stop: int,
    out: Pointer,
    cos_sin: Pointer,
    last_position: int,
    width: int,
    positions: Pointer,
    axis_stride: int,
    axes: Pointer,
    places: Pointer,
) -> None:
    for token in range(start, stop):
        places[token] = token
        for i in range(width):
            position = min(
                max(positions[axes[i] * axis_stride + token], 0), last_position
            )
            out[token * width + i] = cos_sin[position * width + i]


def mix_angles(
    cos_sin: torch.Tensor, positions: torch.Tensor, axes: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Positions and angles for `rotate`, where column i follows `positions[axes[i]]`."""
    tokens, (known, width) = positions.shape[1], cos_sin.shape
    out, places = cos_sin.new_empty(tokens, width), positions.new_empty(tokens)
    _mix_angles[tokens, 4 * width](
        out, cos_sin, known - 1, width, positions, positions.stride(0), axes, places
    )
    return places, out
