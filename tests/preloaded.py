"""What the process that tests fork from has imported."""

import gc
import operator
from importlib import import_module

from vllm.model_executor.models import registry
from vllm.platforms import current_platform

for name in (
    f"vllm_plugin_zero.{current_platform.device_type}.worker",
    "vllm_plugin_zero.scheduler.scheduler",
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
