"""What our workers on both devices have in common."""

from typing import Any

from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_plugin_zero.hijack import Original, install, patches
from vllm_plugin_zero.upstream.runner import BaseWorker
from vllm_plugin_zero.worker.runner import ZeroModelRunner

# What vLLM asks of a worker as part of a step, or between any two steps.
_PART_OF_STEPS = {
    *("sample_tokens", "take_draft_token_ids"),
    *("next_kv_transfer_poll_time", "poll_kv_transfers"),
}


@patches(WorkerWrapperBase, "__getattr__")
def _after_bursts(original: Original, self: WorkerWrapperBase, attr: str) -> Any:
    """Let bursts finish before any call other than a step.

    Each call from the engine looks the worker's method up here, as does a function
    given to `collective_rpc`. Any of them might change memory that a burst reads.
    """
    if attr not in _PART_OF_STEPS:
        runner = getattr(vars(self).get("worker"), "model_runner", None)
        if isinstance(runner, ZeroModelRunner):
            runner.finish_bursts()
    return original(self, attr)


class ZeroWorker(BaseWorker):
    model_runner: ZeroModelRunner

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        install("worker.worker")

    def zero_stats(self) -> dict[str, Any]:
        """This worker's counters, for `collective_rpc("zero_stats")`."""
        return self.model_runner.ledger.stats()

    def zero_device_times(self) -> dict[str, int]:
        """For benchmarks. Empty unless this worker bursts."""
        runner = self.model_runner
        return runner.ledger.device_times() if runner.executor else {}
