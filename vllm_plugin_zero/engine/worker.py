"""What our workers on both devices have in common."""

from abc import abstractmethod
from typing import Any

from vllm.v1.worker.gpu_worker import Worker

from vllm_plugin_zero.engine.runner import ZeroModelRunner
from vllm_plugin_zero.executor.device import Device


class ZeroWorker(Worker):
    model_runner: ZeroModelRunner

    @abstractmethod
    def make_device(self) -> Device: ...

    def _make_model_runner(self) -> ZeroModelRunner:
        return ZeroModelRunner(self.vllm_config, self.make_device())

    def zero_stats(self) -> dict[str, Any]:
        """This worker's counters, for `collective_rpc("zero_stats")`."""
        if self.model_runner.executor is not None:
            self.model_runner.executor.drain()
        return self.model_runner.stats.to_dict()
