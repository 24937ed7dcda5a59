"""Sends the CPU's unquantised linear layers to our kernel.

vLLM chooses among oneDNN, its own C++ and `F.linear`, with no hook. The PyPI
wheel has only the last, which is several times too slow for 16-bit decoding.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers import utils, vocab_parallel_embedding

from vllm_plugin_zero.cpu.kernels.linear import linear
from vllm_plugin_zero.hijack import patches


class Redirect(TorchFunctionMode):
    """A context in which direct calls of `F.linear` go to our kernel too."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        chosen = linear if func is torch.nn.functional.linear else func
        return chosen(*args, **kwargs or {})


@patches(utils, "dispatch_cpu_unquantized_gemm", "replace")
@patches(vocab_parallel_embedding, "dispatch_cpu_unquantized_gemm", "replace")
def _choose_kernel(layer: torch.nn.Module, remove_weight: bool) -> None:
    layer.cpu_linear = linear  # type: ignore[assignment]
