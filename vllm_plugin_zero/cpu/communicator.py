"""Collectives over gloo that a recording can hold."""

from functools import partial

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.base_device_communicator import (
    DeviceCommunicatorBase,
)

from vllm_plugin_zero.cpu.recorder import opaque_call


class GlooCommunicator(DeviceCommunicatorBase):
    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        opaque_call(partial(dist.all_reduce, group=self.device_group), input_)
        return input_

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        parts = [input_.new_empty(input_.shape) for _ in range(self.world_size)]
        gather = partial(dist.all_gather, group=self.device_group)
        opaque_call(gather, parts, input_.contiguous())
        return torch.cat(parts, dim)
