"""vLLM's interface for LoRA products, on our CPU kernel."""

from collections.abc import Sequence
from typing import Any

import torch

from vllm_plugin_zero.cpu.kernels.launch import as_rows
from vllm_plugin_zero.cpu.kernels.lora import adapt
from vllm_plugin_zero.upstream.layers import BasePunicaWrapper

Tensors = Sequence[torch.Tensor]


class CpuPunicaWrapper(BasePunicaWrapper):
    """Reads each token's adapter from memory, so that one recording serves all."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.select_no_adapter()

    def add_shrink(
        self,
        y: Tensors,
        x: torch.Tensor,
        lora_a_stacked: Tensors,
        scale: float,
        **kwargs: Any,
    ) -> None:
        for out, weights in zip(y, lora_a_stacked, strict=True):
            adapt(out, as_rows(x), weights, self.slots_by_token, True, scale)

    def add_expand(
        self,
        y: torch.Tensor,
        x: Tensors,
        lora_b_stacked: Tensors,
        output_slices: Sequence[int],
        offset_start: int = 0,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        outs = y.view(-1, y.shape[-1])[:, offset_start:]
        for reduced, weights, width in zip(x, lora_b_stacked, output_slices, strict=True):
            adapt(outs[:, :width], reduced, weights, self.slots_by_token, add_inputs)
            outs = outs[:, width:]

    def add_lora_embedding(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_b_stacked: torch.Tensor,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        adapt(y, x, lora_b_stacked, self.slots_by_token, add_inputs)

    def add_lora_linear(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: Tensors,
        lora_b_stacked: Tensors,
        scale: float,
        output_slices: Sequence[int],
        **kwargs: Any,
    ) -> None:
        outs = y.view(-1, y.shape[-1])
        for a, b, width in zip(
            lora_a_stacked, lora_b_stacked, output_slices, strict=True
        ):
            _add_both(outs[:, :width], x, a, b, self.slots_by_token, scale)
            outs = outs[:, width:]

    def add_lora_logits(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: torch.Tensor,
        lora_b_stacked: torch.Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        out = y.view(-1, y.shape[-1])
        _add_both(out, x, lora_a_stacked, lora_b_stacked, self.slots_by_logit, scale)


def _add_both(
    out: torch.Tensor,
    x: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
) -> None:
    reduced = torch.empty(len(out), a.shape[-2], dtype=torch.float32)
    adapt(reduced, as_rows(x), a, slots, False, scale)
    adapt(out, reduced, b, slots, True)
