"""The C++ kernels that DFlash calls directly, to turn hidden states into keys."""

from importlib import import_module

import torch

from vllm_plugin_zero.cpu.kernels import pointwise
from vllm_plugin_zero.cpu.kernels.launch import as_rows
from vllm_plugin_zero.cpu.refusals import refusal
from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.upstream import names


def apply() -> None:
    reason = "it calls a C++ kernel that the PyPI wheel lacks"
    ops = import_module(names.CUSTOM_OPS)
    apply_hijack(ops, "rms_norm", _rms_norm, reason=reason)
    apply_hijack(ops, "rotary_embedding", _rotary_embedding, reason=reason)


def _rms_norm(
    out: torch.Tensor, input: torch.Tensor, weight: torch.Tensor, epsilon: float
) -> None:
    """A matrix of weights has a row for each entry of the input's first dimension."""
    parts = (
        zip(out, input, weight, strict=True)
        if weight.dim() == 2
        else [(out, input, weight)]
    )
    for target, x, scales in parts:
        normalised, _ = pointwise.rms_norm(scales, epsilon, as_rows(x))
        pointwise.copy_rows(target.view(normalised.shape), normalised)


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
