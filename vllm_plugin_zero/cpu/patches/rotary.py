"""Sends rotary embeddings to our CPU kernel: the PyPI wheel lacks vLLM's.

`CustomOp.register_oot` matches exact class names, so it would miss the many
subclasses (Llama 3, YaRN, ...) that inherit this method.
"""

from functools import cache

import torch
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.mrope import (
    MRotaryEmbedding,
    apply_interleaved_rope,
)

from vllm_plugin_zero.cpu.kernels.pointwise import mix_angles, rotate
from vllm_plugin_zero.hijack import patches


@patches(RotaryEmbedding, "forward_cpu", "replace")
def _forward_cpu(
    self: RotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    return _rotate_both(self, positions, self.cos_sin_cache, query, key)


@patches(MRotaryEmbedding, "forward_cpu", "replace")
def _forward_mixed(
    self: MRotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if type(self).forward_native is not MRotaryEmbedding.forward_native:
        return self.forward_native(positions, query, key, offsets)
    angles = self.cos_sin_cache
    if positions.dim() == 2:
        axes = _axes(tuple(self.mrope_section), self.mrope_interleaved)
        positions, angles = mix_angles(angles, positions, axes)
    return _rotate_both(self, positions, angles, query, key)


def _rotate_both(
    self: RotaryEmbedding,
    positions: torch.Tensor,
    angles: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    for heads in (query, key):
        if heads is not None:
            rotate(heads, positions, angles, self.head_size, self.is_neox_style)
    return query, key


@cache
def _axes(sections: tuple[int, ...], interleaved: bool) -> torch.Tensor:
    """For each cosine and then each sine, the axis whose position it follows."""
    axes = torch.arange(len(sections))
    if interleaved:
        each = axes[:, None].expand(-1, sum(sections))
        return apply_interleaved_rope(each, list(sections)).repeat(2)
    return axes.repeat_interleave(torch.tensor(sections)).repeat(2)
