"""What all of our drafters share."""

from dataclasses import replace

from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin_zero.engine.target import VllmTarget
from vllm_plugin_zero.executor.buffers import Batch
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.shapes import RoundShape


class SpeculatorDrafter:
    def __init__(
        self, runner: GPUModelRunner, target: VllmTarget, device: Device
    ) -> None:
        self.runner, self.target, self.device = runner, target, device
        self.speculator = runner.speculator
        self._input_batches: dict[RoundShape, InputBatch] = {}

    def plan(self, shape: RoundShape) -> None:
        self._input_batches[shape] = InputBatch.make_dummy(
            shape.rows, shape.tokens, self.runner.input_buffers
        )

    def load_batch(self) -> None:
        pass

    def input_batch(self, batch: Batch, shape: RoundShape) -> InputBatch:
        """The round's scoring pass, in the form that speculators take."""
        return replace(self._input_batches[shape], idx_mapping=batch.rows[: shape.rows])
