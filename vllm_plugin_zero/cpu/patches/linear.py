"""Sends the CPU's unquantised linear layers to our kernel.

vLLM chooses among oneDNN, its own C++ and `F.linear`, with no hook. The PyPI
wheel has only the last, which is several times too slow for 16-bit decoding.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers import utils, vocab_parallel_embedding

from vllm_plugin_zero.cpu.kernels.linear import linear
from vllm_plugin_zero.hijack import apply_hijack


class Redirect(TorchFunctionMode):
    """A context in which direct calls of `F.linear` go to our kernel too."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        chosen = linear if func is torch.nn.functional.linear else func
        return chosen(*args, **kwargs or {})


def apply() -> None:
    for module in (utils, vocab_parallel_embedding):
        apply_hijack(
            module,
            "dispatch_cpu_unquantized_gemm",
            _choose_kernel,
            reason="the PyPI wheel has no fast CPU matrix kernel",
        )


def _choose_kernel(layer: torch.nn.Module, remove_weight: bool) -> None:
    layer.cpu_linear = linear  # type: ignore[assignment]
