"""Lets the KV cache take memory only as it fills: torch.zeros writes to every page."""

import numpy as np
import torch
from vllm.v1.worker import utils

from vllm_plugin_zero.hijack import patches
from vllm_plugin_zero.upstream import names

_ALIGNMENT = 64  # That of torch's own tensors.


@patches(utils, names.ALLOCATE_KV_BUFFER, "replace")
def _allocate(raw_size: int, device: torch.device) -> torch.Tensor:
    zeros = np.zeros(raw_size + _ALIGNMENT, np.int8)
    return torch.from_numpy(zeros[-zeros.ctypes.data % _ALIGNMENT :][:raw_size])
