"""Replaces the C++ kernels that DFlash calls directly, which the PyPI wheel lacks."""

from importlib import import_module

import torch

from vllm_plugin_zero.cpu.kernels import pointwise
from vllm_plugin_zero.cpu.kernels.launch import as_rows
from vllm_plugin_zero.cpu.refusals import refusal
from vllm_plugin_zero.hijack import patches
from vllm_plugin_zero.upstream import names

_OPS = import_module(names.CUSTOM_OPS)


@patches(_OPS, "rms_norm", "replace")
def _rms_norm(
    out: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> None:
    # A matrix of weights has a row for each entry of the input's first dimension.
    parts = (
        zip(out, input, weight, strict=True)
        if weight.dim() == 2
        else [(out, input, weight)]
    )
    for target, x, scales in parts:
        normalised, _ = pointwise.rms_norm(scales, epsilon, as_rows(x))
        pointwise.copy_rows(target.view(normalised.shape), normalised)


@patches(_OPS, "rotary_embedding", "replace")
def _rotary_embedding(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin_cache: torch.Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    if rope_dim_offset or inverse:
        raise refusal("an offset or inverse rotary embedding")
    for heads in (query, key):
        if heads is not None:
            pointwise.rotate(heads, positions, cos_sin_cache, head_size, is_neox)
