"""What our workers on both devices have in common."""

from typing import Any

from vllm_plugin_zero.engine.runner import ZeroModelRunner
from vllm_plugin_zero.upstream.runner import BaseWorker


class ZeroWorker(BaseWorker):
    model_runner: ZeroModelRunner

    def zero_stats(self) -> dict[str, Any]:
        """This worker's counters, for `collective_rpc("zero_stats")`."""
        if self.model_runner.executor is not None:
            self.model_runner.executor.drain()
        return self.model_runner.stats.to_dict()

    def zero_device_times(self) -> dict[str, int]:
        """For benchmarks: the time in bursts, and between bursts that follow on."""
        if (executor := self.model_runner.executor) is None:
            return {}
        busy, idle = (round(1e6 * seconds) for seconds in executor.total_time)
        return {"busy_microseconds": busy, "idle_microseconds": idle}
