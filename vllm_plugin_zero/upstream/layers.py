"""Private parts of the layers that the CPU platform replaces."""

import torch
from vllm import _custom_ops
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

# The module of vLLM's C++ operators, some of which we replace.
custom_ops = _custom_ops


class BasePunicaWrapper(PunicaWrapperCPU):
    """Its tables of adapter slots are whole, so that their addresses never change."""

    @property
    def slots_by_token(self) -> torch.Tensor:
        return self._token_lora_indices

    @property
    def slots_by_logit(self) -> torch.Tensor:
        return self._sampler_indices

    def select_no_adapter(self) -> None:
        self._token_lora_indices.fill_(-1)
        self._sampler_indices.fill_(-1)
        self._embeddings_indices.zero_()


def drop_cpu_linear_kernels() -> None:
    """Make vLLM forget its quantised kernels for the CPU, which need its C++ build."""
    from vllm.model_executor.kernels import linear
    from vllm.platforms.interface import PlatformEnum

    for candidates in (
        linear._POSSIBLE_KERNELS,
        linear._POSSIBLE_INT8_KERNELS,
        linear._POSSIBLE_FP8_KERNELS,
        linear._POSSIBLE_FP8_BLOCK_KERNELS,
    ):
        candidates[PlatformEnum.CPU].clear()
