"""The few places where torch and vLLM reach past the preloaded library."""

from functools import wraps

import torch
from torch._inductor.runtime.benchmarking import benchmarker
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.autotuner import Autotuner
from vllm.compilation.backends import VllmBackend
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm.distributed.device_communicators import cuda_wrapper
from vllm.v1.sample.ops import topk_topp_triton

from tests.mock_gpu import native


def without_computing(compile_model):
    """Inductor tries kernels on inputs that it has not filled."""

    @wraps(compile_model)
    def paused(*args, **kwargs):
        with native.setting("computing", False):
            return compile_model(*args, **kwargs)

    return paused


def install():
    wrapper = TorchCompileWithNoGuardsWrapper
    wrapper.aot_compile = _disable_current_modes()(without_computing(wrapper.aot_compile))
    VllmBackend.__call__ = without_computing(VllmBackend.__call__)
    # All of an autotuner's candidates take the same time here.
    benchmarker.benchmark_gpu = lambda *args, **kwargs: 1.0
    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda tuner, kwargs: prune(tuner, kwargs)[:1]
    Autotuner._bench = lambda *args, **kwargs: [1.0] * 3
    torch.backends.cudnn.enabled = False  # It has a CUDA runtime of its own inside.
    # Its programs wait for each other, and the mock runs them one after another.
    topk_topp_triton.capacity = lambda key, args: 1
    # Sleep mode opens NVIDIA's cudart by its path.
    cuda_wrapper.find_loaded_library = lambda name: native.library._name
