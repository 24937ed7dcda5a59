"""LoRA. Each request's adapter is fixed for a burst, and the model's layers apply it."""

from collections.abc import Sequence

import numpy as np
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.lora_utils import NO_LORA_ID, create_lora_capture_hook

from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.base import Runner, VllmStage


class Adapters(VllmStage):
    """Launches nothing. Its name among a round's options selects the recording of the
    forward pass that includes LoRA.

    It is not optional: a batch without adapters must clear the last batch's.
    """

    name = "adapters"

    @classmethod
    def applies(cls, runner: Runner) -> bool:
        return runner.lora_config is not None

    def asked_by(self, request: NewRequestData) -> bool:
        return request.lora_request is not None

    def plan(self, shape: RoundShape) -> None:
        """vLLM's kernels leave a capture without an active adapter empty."""
        runner = self.runner
        if runner.has_dummy_adapters:
            active = runner.lora_config.max_loras + 1 if self.name in shape.options else 0
            select = create_lora_capture_hook(runner.lora_config, runner)
            select(active, shape.batch_size, shape.tokens)

    def load(self, queries: Sequence[Query], shape: RoundShape) -> None:
        state, ids = self.runner.lora_state, np.full(shape.batch_size, NO_LORA_ID)
        ids[: len(queries)] = state.lora_ids[[query.row for query in queries]]
        mapping = tuple(ids.repeat(shape.width).tolist())
        active = state.get_activate_loras([query.request_id for query in queries])
        self.runner.activate_adapters(mapping, active)

    def run(self, state: RoundState) -> None:
        pass
