"""Sends rotary embeddings to our CPU kernel.

`CustomOp.register_oot` matches exact class names, so it would miss the many
subclasses (Llama 3, YaRN, ...) that inherit this method.
"""

import torch
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_plugin_zero.cpu.kernels.pointwise import rotate
from vllm_plugin_zero.hijack.registry import apply_hijack


def apply() -> None:
    apply_hijack(
        RotaryEmbedding,
        "forward_cpu",
        _forward_cpu,
        reason="it calls a C++ kernel that the PyPI wheel lacks",
    )


def _forward_cpu(
    self: RotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    for heads in (query, key):
        if heads is not None:
            rotate(
                heads, positions, self.cos_sin_cache, self.head_size, self.is_neox_style
            )
    return query, key
