"""Sends RMS norms to our CPU kernel, in place of eight ATen calls.

`CustomOp.register_oot` matches exact class names, so it would miss the subclass
that vLLM's Transformers backend uses.
"""

from typing import Any

import torch
from vllm.model_executor.layers.layernorm import RMSNorm

from vllm_plugin_zero.cpu.kernels.pointwise import rms_norm
from vllm_plugin_zero.hijack import patches


@patches(RMSNorm, "forward_cpu", "replace")
def _forward_cpu(
    self: RMSNorm, *args: Any, **kwargs: Any
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    # Takes what `forward_native` takes; the inherited method names no parameter.
    if self.variance_size_override is not None:
        return self.forward_native(*args, **kwargs)
    out, total = rms_norm(self.weight, self.variance_epsilon, *args, **kwargs)
    return out if total is None else (out, total)
