"""vLLM's mixture-of-experts layer, on our CPU kernels."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as stock
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

from vllm_plugin_zero.cpu.kernels.experts import (
    Projection,
    clamped_swiglu,
    mix_experts,
)
from vllm_plugin_zero.cpu.kernels.launch import as_rows
from vllm_plugin_zero.cpu.kernels.pointwise import gelu_tanh, silu_and_mul
from vllm_plugin_zero.cpu.refusals import refusal
from vllm_plugin_zero.hijack import apply_hijack

_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": silu_and_mul,
    "gelu_tanh": partial(gelu_tanh, gated=True),
    "swigluoai": clamped_swiglu,
}


class CpuExperts(stock.UnquantizedFusedMoEMethod):
    is_monolithic = False  # vLLM's routers choose the experts.

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object,
        shared_experts_input: torch.Tensor | None,
    ) -> torch.Tensor:
        if (name := layer.activation.value) not in _ACTIVATIONS:
            raise refusal(f"the experts' activation {name}")
        for option in (
            "apply_router_weight_on_input",
            "swiglu_limit",
            "swiglu_alpha",
            "swiglu_beta",
        ):
            if getattr(layer, option, None):
                raise refusal(f"the experts' option {option}")
        up, down = self.projection(layer, "w13"), self.projection(layer, "w2")
        experts, activation = layer.local_num_experts, _ACTIVATIONS[name]
        return mix_experts(
            as_rows(x), experts, topk_ids, topk_weights, up, activation, down
        )

    def projection(self, layer: Any, name: str) -> Projection:
        return getattr(layer, f"{name}_weight"), getattr(layer, f"{name}_bias", None)


@cache
def install() -> None:
    stock.UnquantizedFusedMoEMethod.register_oot(CpuExperts)
    reason = "the PyPI wheel lacks vLLM's C++ kernels for experts"
    apply_hijack(stock, "select_unquantized_moe_backend", _no_backend, reason=reason)
    reason = "it drops a softmax router's correction bias"
    apply_hijack(CPURouter, "__init__", _keep_the_bias, mode="wrap", reason=reason)


def _no_backend(moe_config: object) -> tuple[UnquantizedMoeBackend, None]:
    return UnquantizedMoeBackend.OOT, None


def _keep_the_bias(
    original: Callable[..., None], self: CPURouter, *args: Any, **kwargs: Any
) -> None:
    """vLLM's grouped routing applies the bias, and one group is no grouping."""
    original(self, *args, **kwargs)
    if (
        self.e_score_correction_bias is not None
        and self.scoring_func == "softmax"
        and not (self.use_grouped_topk or self.custom_routing_function)
    ):
        self.use_grouped_topk, self.num_expert_group, self.topk_group = True, 1, 1
