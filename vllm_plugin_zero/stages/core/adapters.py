"""LoRA. Each request's adapter is fixed for a burst, and the model's layers apply it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.lora_utils import NO_LORA_ID, create_lora_capture_hook

from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Runner, Trial, VllmStage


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

    def set_up(self) -> None:
        self._has_dummies = False
        self._trial_weights: list[torch.Tensor] = []

    @contextmanager
    def start_up(self) -> Iterator[None]:
        """The dummy adapters must go whatever happens, since they take users' ids."""
        runner, self._has_dummies = self.runner, True
        try:
            with runner.maybe_setup_dummy_loras(runner.lora_config, remove_lora=False):
                yield
        finally:
            self._has_dummies = False
            runner.maybe_remove_all_loras(runner.lora_config)
            while self._trial_weights:
                self._trial_weights.pop().zero_()

    def trial(self) -> Trial:
        """A dummy adapter changes nothing, so it gets weights for the last layer."""
        adapter = LoRARequest("self-check", 1, "/not/a/real/path")
        self.runner.add_lora(adapter)
        layers = self.runner.model.modules()
        generator = torch.Generator().manual_seed(0)
        for last in [m for m in layers if isinstance(m, BaseLinearLayerWithLoRA)][-1:]:
            self._trial_weights = [*last.lora_a_stacked, *last.lora_b_stacked]
        for weight in self._trial_weights:
            values = torch.randn(weight.shape[1:], generator=generator, device="cpu")
            weight.copy_(2 * values / weight.shape[-1] ** 0.5)
        return Trial({"logprobs": 1}, adapter=adapter)

    def plan(self, shape: RoundShape) -> None:
        """vLLM's kernels leave a capture without an active adapter empty."""
        runner = self.runner
        if self._has_dummies:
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
