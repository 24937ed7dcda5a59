"""Products in which each token has its own adapter's matrix, or none."""

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.matrices import dot_products
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    at,
    load,
    scratch,
    store,
)

_TOKENS, _COLUMNS = 32, 96
_SUMS = _TOKENS * _COLUMNS
_product = dot_products([4, 4, 4, 3], reach=1)


@kernel
def _adapt(
    start: int,
    stop: int,
    out: Pointer,
    out_stride: int,
    x: Pointer,
    x_stride: int,
    weights: Pointer,
    slot_stride: int,
    slots: Pointer,
    tokens: int,
    columns: int,
    depth: int,
    accumulate: int,
    scale: float,
) -> None:
    """An item is a block of the output. Neighbours with one adapter share its reads."""
    sums, across = scratch(_SUMS, np.float32), -(-columns // _COLUMNS)
    for item in range(start, stop):
        token, column = item // across * _TOKENS, item % across * _COLUMNS
        end, width = min(token + _TOKENS, tokens), min(_COLUMNS, columns - column)
        while token < end:
            slot, rows = slots[token], 1
            while token + rows < end and slots[token + rows] == slot:
                rows += 1
            if slot >= 0:
                a = at(x, token * x_stride), x_stride
                b = at(weights, slot * slot_stride + column * depth), depth
                _product((sums, width), a, b, at(b[0], width * depth), rows, width, depth)
                for r in range(rows):
                    target = at(out, (token + r) * out_stride + column)
                    for c in range(width):
                        before = load(target, c) if accumulate else np.float32(0)
                        store(target, c, before + sums[r * width + c] * np.float32(scale))
            token += rows


def adapt(
    out: torch.Tensor,
    x: torch.Tensor,
    weights: torch.Tensor,
    slots: torch.Tensor,
    accumulate: bool,
    scale: float = 1.0,
) -> None:
    """Set, or add to, each token's row of `out`: `scale * x @ weights[slot, 0].T`.

    A token whose slot is negative is skipped.
    """
    tokens, depth = x.shape
    columns = min(weights.shape[-2], out.shape[1])
    items = -(-tokens // _TOKENS) * -(-columns // _COLUMNS)
    # A short product is mostly the cost of adding up its lanes.
    _adapt[items, min(tokens, _TOKENS) * _COLUMNS * (depth + 128)](
        out,
        out.stride(0),
        x,
        x.stride(0),
        weights,
        weights.stride(0),
        slots,
        tokens,
        columns,
        depth,
        accumulate,
        float(scale),
    )
