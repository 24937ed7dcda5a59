"""Numba kernels for `stages/drafters/draft_head.py`."""

import numpy as np
import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, load, scratch, store
from vllm_plugin_zero.cpu.kernels.quantized.layout import Packed
from vllm_plugin_zero.cpu.kernels.quantized.linear import packed_linear
from vllm_plugin_zero.cpu.kernels.quantized.rounding import quantize

_SHORTLIST = 16


def can_pack(weight: torch.Tensor) -> bool:
    return True


def pack_head(weight: torch.Tensor) -> Packed:
    return quantize(weight, 4)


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
