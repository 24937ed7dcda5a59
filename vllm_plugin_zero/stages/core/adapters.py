"""LoRA. Each request's adapter is fixed for a burst, and the model's layers apply it."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.request import LoRARequest
from vllm.v1.worker.gpu.lora_utils import NO_LORA_ID

from vllm_plugin_zero.executor.queries import QueryInfo
from vllm_plugin_zero.executor.stage import RoundShape
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts


class Adapters(VllmStage):
    """Launches nothing. Its name among a round's options selects the recording of the
    forward pass that includes LoRA.

    The stage is not optional: a batch without adapters must deactivate the last batch's.
    """

    name = "adapters"

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.lora is not None

    def set_up(self) -> None:
        assert self.engine.lora is not None
        self._lora, self._has_dummies = self.engine.lora, False
        self._trial_weights: list[torch.Tensor] = []

    @contextmanager
    def start_up(self) -> Iterator[None]:
        """Always remove the dummy adapters, since users' adapters have the same ids."""
        self._has_dummies = True
        try:
            with self._lora.dummies():
                yield
        finally:
            self._has_dummies = False
            self._lora.manager.remove_all_adapters()
            while self._trial_weights:
                self._trial_weights.pop().zero_()

    def prepare_trial(self) -> Trial:
        """A dummy adapter changes nothing, so it gets weights for the last layer."""
        adapter = LoRARequest("self-check", 1, "/not/a/real/path")
        self._lora.manager.add_adapter(adapter)
        layers = self.engine.model.modules()
        generator = torch.Generator().manual_seed(0)
        for last in [m for m in layers if isinstance(m, BaseLinearLayerWithLoRA)][-1:]:
            self._trial_weights = [*last.lora_a_stacked, *last.lora_b_stacked]
        for weight in self._trial_weights:
            values = torch.randn(weight.shape[1:], generator=generator, device="cpu")
            weight.copy_(2 * values / weight.shape[-1] ** 0.5)
        return Trial({"logprobs": 1}, adapter=adapter)

    def plan(self, shape: RoundShape) -> None:
        """Record with an active adapter, or vLLM's LoRA kernels would not launch."""
        if self._has_dummies:
            most = self.engine.config.lora_config.max_loras + 1
            active = most if self.name in shape.options else 0
            self._lora.activate_dummies(active, shape.batch_size, shape.tokens)

    def load(self, queries: list[QueryInfo], shape: RoundShape) -> None:
        state, ids = self._lora.state, np.full(shape.batch_size, NO_LORA_ID)
        ids[: len(queries)] = state.lora_ids[[query.row for query in queries]]
        mapping = tuple(ids.repeat(shape.width).tolist())
        active = state.get_activate_loras([query.request_id for query in queries])
        self._lora.activate(mapping, active)
