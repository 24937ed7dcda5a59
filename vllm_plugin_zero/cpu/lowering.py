"""Kernels for the ATen calls of a top-k or top-p round, so that it replays natively.

A step through Python is slow there, since the weights have just flushed every cache.
"""

from typing import Any

import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer
from vllm_plugin_zero.cpu.kernels.pointwise import to_float32

aten = torch.ops.aten


def lower(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Launch a kernel in place of the call and return its result, or NotImplemented."""
    if func is aten._to_copy.default and kwargs == {"dtype": torch.float32}:
        if _is_dense(args[0], 2, torch.bfloat16, torch.float16):
            return to_float32(args[0])
    elif func is aten.index.Tensor and len(args[1]) == 1:
        values, [indices] = args
        if _is_dense(values, 1, torch.int32, torch.float32) and _is_dense(
            indices, 1, torch.int32, torch.int64
        ):
            out = values.new_empty(len(indices))
            _gather[len(indices)](out, values, indices, len(values))
            return out
    return NotImplemented


def _is_dense(x: torch.Tensor, dims: int, *dtypes: torch.dtype) -> bool:
    return x.dim() == dims and x.numel() > 0 and x.is_contiguous() and x.dtype in dtypes


@kernel
def _gather(
    start: int, stop: int, out: Pointer, values: Pointer, indices: Pointer, count: int
) -> None:
    for i in range(start, stop):
        out[i] = values[indices[i] % count]  # A negative index counts from the end.
