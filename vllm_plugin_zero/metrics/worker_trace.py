"""Lets `llm.metric` trace any worker, vLLM's own included.

A worker extension would do, but only a platform can name one, and with the switch
off the platform is not ours.
"""

import time
from typing import Any

from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_plugin_zero.hijack import patches


@patches(WorkerWrapperBase, "zero_trace", "add")
def _zero_trace(self: WorkerWrapperBase, command: str, on_device: bool = False) -> Any:
    """Answers `llm.metric`'s commands: "start", "take" and "peaks"."""
    # Imported late: they pull in modules that a CPU worker must first prepare for.
    from vllm_plugin_zero.metrics import hardware
    from vllm_plugin_zero.metrics.tracer import Tracer

    worker = self.worker
    if command == "start":
        self._zero_tracer = Tracer(self, on_device)
        return hardware.describe(worker)
    if command == "take":
        steps = self._zero_tracer.take()
        return time.perf_counter(), steps
    return hardware.peaks(worker.device, worker.model_config.dtype)
