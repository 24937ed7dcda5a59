"""The parts of vLLM's sampler that rounds share with stock steps."""

from collections.abc import Callable

import torch
from torch.utils._pytree import tree_leaves
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.sample.sampler import Sampler


def draft_temperature(sampler: Sampler) -> UvaBackedTensor:
    """Each request's temperature for drafting. Before 0.36 it is the target's."""
    states = sampler.sampling_states
    return getattr(states, "draft_temperature", states.temperature)


def draft_temperature_option(
    sampler: Sampler, fixed: Callable[[UvaBackedTensor], torch.Tensor]
) -> dict[str, torch.Tensor]:
    """An argument of `rejection_sample` from 0.36 on. `fixed` pins a value's address."""
    if (drafting := draft_temperature(sampler)) is sampler.sampling_states.temperature:
        return {}
    return {"draft_temperature": fixed(drafting)}


def top_k_scratch() -> list[torch.Tensor]:
    """The buffers of the top-k kernels, which vLLM frees when it needs larger ones.

    Each release names them differently, so this takes all that the module's
    dictionaries hold.
    """
    return [*filter(torch.is_tensor, tree_leaves(vars(topk_topp_triton)))]
