"""Keeps packed weights as a layer's parameters, where reloading and sleep find them."""

from typing import Any

import torch

from vllm_plugin_zero.cpu.kernels.quantized.layout import Packed

# For the tensors with which `Packed` begins.
_SCALES = "scale", "zero_point", "column_scale", "input_scale"
_SUFFIXES = ["", *(f"_{name}" for name in _SCALES)]


def put_packed(layer: Any, name: str, weight: Packed) -> None:
    for suffix, tensor in zip(_SUFFIXES, weight, strict=False):
        if isinstance(tensor, torch.Tensor) and not isinstance(
            tensor, torch.nn.Parameter
        ):
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        setattr(layer, name + suffix, tensor)
    setattr(layer, f"{name}_layout", weight[len(_SUFFIXES) :])


def get_packed(layer: Any, name: str = "weight") -> Packed:
    tensors = (getattr(layer, name + suffix, None) for suffix in _SUFFIXES)
    return Packed._make((*tensors, *getattr(layer, f"{name}_layout")))
