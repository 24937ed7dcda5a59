"""Kernels for the commonest ATen calls in a round, so that it replays natively.

A step through Python is slow there, since the weights have just flushed every cache.
"""

from typing import Any

import torch

from vllm_plugin_zero.cpu.kernels.pointwise import copy_rows, to_float32

_FLOATS = torch.bfloat16, torch.float16, torch.float32


def lower(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Launch a kernel in place of the call and return its result, or NotImplemented."""
    if func is torch.ops.aten._to_copy.default and kwargs == {"dtype": torch.float32}:
        if _has_dense_rows(args[0]):
            return to_float32(args[0])
    elif func is torch.ops.aten.copy_.default:
        target, source = args[:2]
        if (
            target.shape == source.shape
            and target.is_contiguous()
            and all(map(_has_dense_rows, args[:2]))
        ):
            return copy_rows(target, source)
    return NotImplemented


def _has_dense_rows(x: torch.Tensor) -> bool:
    return x.dim() == 2 and x.numel() > 0 and x.stride(1) == 1 and x.dtype in _FLOATS
