"""Numba kernels for `stages/drafters/draft_head.py`."""

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, load, scratch, store
from vllm_plugin_zero.cpu.kernels.quantized.layout import BLOCK, Packed, pad_to
from vllm_plugin_zero.cpu.kernels.quantized.linear import packed_linear
from vllm_plugin_zero.cpu.kernels.quantized.rounding import input_sizes, quantize
from vllm_plugin_zero.cpu.kernels.vectors import LANES

# With more rows than this, arithmetic sets the pace and fewer bits gain nothing.
MOST_ROWS = 64
_SHORTLIST = 16
_ROWS_AT_ONCE = 2048  # Bounds the memory that a repack takes.


def can_pack(weight: torch.Tensor) -> bool:
    return True


def pack_head(weight: torch.Tensor) -> Packed:
    return quantize(weight, 4)


def repack_head(packed: Packed, weight: torch.Tensor) -> None:
    assert packed.input_scales is not None
    some_rows = weight[:: max(len(weight) // _ROWS_AT_ONCE, 1)]
    packed.input_scales.copy_(input_sizes(pad_to(some_rows, BLOCK)))
    for start in range(0, len(weight), _ROWS_AT_ONCE):
        piece = quantize(weight[start : start + _ROWS_AT_ONCE], 4, packed.input_scales)
        strips = slice(start // LANES, (start + _ROWS_AT_ONCE) // LANES)
        packed.codes[strips], packed.scales[strips] = piece.codes, piece.scales
        packed.column_scales[strips] = piece.column_scales


def head_logits(x: torch.Tensor, packed: Packed, weight: torch.Tensor) -> torch.Tensor:
    logits = packed_linear(x, packed)
    _rescore[len(x), len(weight)](logits, x, weight, *weight.shape)
    return logits


@kernel
def _rescore(
    start: int,
    stop: int,
    logits: Pointer,
    x: Pointer,
    weight: Pointer,
    vocab: int,
    depth: int,
) -> None:
    # In descending order.
    best, tokens = scratch(_SHORTLIST, np.float32), scratch(_SHORTLIST, np.int64)
    for row in range(start, stop):
        for place in range(_SHORTLIST):
            best[place], tokens[place] = -np.inf, 0
        for token in range(vocab):
            value, place = load(logits, row * vocab + token), _SHORTLIST - 1
            if value > best[place]:
                while place and value > best[place - 1]:
                    best[place], tokens[place] = best[place - 1], tokens[place - 1]
                    place -= 1
                best[place], tokens[place] = value, token
        for place in range(_SHORTLIST):
            token, exact = tokens[place], np.float32(0)
            for i in range(depth):
                exact += load(x, row * depth + i) * load(weight, token * depth + i)
            store(logits, row * vocab + token, exact)
