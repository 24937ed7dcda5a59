"""Private parts of the layers that the CPU platform replaces."""

from typing import Any

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


class BasePunicaWrapper(PunicaWrapperCPU):
    """Hands out whole tables of adapter slots, so that their addresses never change."""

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


def image_ranges(layer: torch.nn.Module, metadata: Any) -> Any:
    """For each request, the spans of tokens that attend both ways in this layer.

    Gemma 4 has them in only some layers. From 0.36 on a layer says so itself, and
    before that the model clears this attribute of the others' metadata.
    """
    return getattr(layer, "use_mm_prefix", True) and metadata.mm_prefix_range
