"""A kernel for the one ATen call in a round's sampling, so that it replays natively.

A step through Python is slow there, since the weights have just flushed every cache.
"""

from typing import Any

import torch

from vllm_plugin_zero.cpu.kernels.pointwise import to_float32

_FLOATS = torch.bfloat16, torch.float16, torch.float32


def lower(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Launch a kernel in place of the call and return its result, or NotImplemented."""
    if func is torch.ops.aten._to_copy.default and kwargs == {"dtype": torch.float32}:
        x = args[0]
        if x.dim() == 2 and x.numel() and x.stride(1) == 1 and x.dtype in _FLOATS:
            return to_float32(x)
    return NotImplemented
