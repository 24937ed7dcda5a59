"""What the process that tests fork from has imported."""

import gc
import operator
from importlib import import_module

gc.disable()  # The imports make millions of objects, and little garbage.
device = import_module("vllm.platforms").current_platform.device_type
registry = import_module("vllm.model_executor.models.registry")
for name in (
    f"vllm_plugin_zero.{device}.worker",
    "vllm_plugin_zero.scheduler.scheduler",
    "vllm.compilation.backends",
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.model_executor.models.llama",
    "vllm.v1.executor.multiproc_executor",
):
    import_module(name)
# vLLM would import itself again in a new process for each new architecture.
registry._run_in_subprocess = operator.call
gc.freeze()
gc.enable()
