"""Lets the KV cache take memory only as it fills."""

import numpy as np
import torch
from vllm.v1.worker import utils

from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.upstream import names

_ALIGNMENT = 64  # That of torch's own tensors.


def apply() -> None:
    reason = "torch.zeros would write to every page"
    apply_hijack(utils, names.ALLOCATE_KV_BUFFER, _allocate, reason=reason)


def _allocate(raw_size: int, device: torch.device) -> torch.Tensor:
    zeros = np.zeros(raw_size + _ALIGNMENT, np.int8)
    return torch.from_numpy(zeros[-zeros.ctypes.data % _ALIGNMENT :][:raw_size])
