"""What the stages of vLLM's models have in common."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_plugin_zero.executor.stage import RoundShape, Stage, Workspace
from vllm_plugin_zero.stages.core.parts import EngineParts

_PLAIN = SamplingParams()


class Trial(NamedTuple):
    """A stage's request in the self-check. It decodes greedily, and would get other
    tokens or logprobs if the stage did nothing."""

    options: Mapping[str, Any] = {}  # Fields of `SamplingParams`.
    prompt: Sequence[int] = (100, 101, 102)
    # Tokens before the prompt, whose keys and values are left at zero.
    skipped: int = 0
    adapter: LoRARequest | None = None
    # For a made-up grammar: from the last token, the only one that may follow.
    next_token: Callable[[int], int] | None = None

    @property
    def prompt_len(self) -> int:
        return self.skipped + len(self.prompt)


class VllmStage(Stage):
    # The fields of `SamplingParams` that the stage serves.
    fields: ClassVar[tuple[str, ...]] = ()
    # The model states and metadata builders whose per-step work the stage does in a
    # round, by the name of their `step_class`.
    serves: ClassVar[tuple[str, ...]] = ()
    # Optional stages that must run whenever this one does.
    needs: tuple[str, ...] = ()
    trial: Trial | None = None  # None if the other stages' trials cover this one.

    def __init__(self, engine: EngineParts, workspace: Workspace) -> None:
        self.engine, self.workspace = engine, workspace
        self.queries, self.requests = workspace.queries, workspace.requests
        self.kernels = workspace.device.kernels
        self.set_up()

    def set_up(self) -> None:
        """Add the stage's tables and buffers."""

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        """Whether this engine has any use for the stage."""
        return True

    @classmethod
    def model_blocker(cls, model: torch.nn.Module) -> str | None:
        """Why the stage cannot serve this model, which may be on the meta device."""
        return None

    def wanted(self, params: SamplingParams) -> bool:
        """Whether a request with these values needs this optional stage."""
        return self.optional and any(
            getattr(params, name) not in (getattr(_PLAIN, name), [], {})
            for name in self.fields
        )

    def start_up(self) -> AbstractContextManager[object]:
        """The context in which the first rounds are recorded and checked."""
        return nullcontext()

    def prepare_trial(self) -> Trial | None:
        """Called within `start_up`, once the rounds are recorded."""
        return self.trial

    def fixed(self, moving: UvaBackedTensor, fill: float = 0) -> torch.Tensor:
        """Copy a per-request value of vLLM's to an address that a recording may hold."""
        return self.queries.add_table(moving.dtype, lambda q: moving.np[q.row], fill)


class BatchStage(VllmStage):
    """A stage that calls code of vLLM's which takes an `InputBatch`."""

    def set_up(self) -> None:
        self._input_batches: dict[tuple[int, int], InputBatch] = {}

    def plan(self, shape: RoundShape) -> None:
        self._input_batches[shape[:2]] = InputBatch.make_dummy(
            shape.batch_size, shape.tokens, self.engine.input_buffers
        )

    def input_batch(self, shape: RoundShape, rows: torch.Tensor) -> InputBatch:
        """The round's scoring pass. Only its device tensors follow the requests."""
        batch = self._input_batches[shape[:2]]
        # In NumPy, since a recording on the CPU takes any tensor for the device's.
        bounds = batch.num_scheduled_tokens
        return replace(batch, idx_mapping=rows, seq_lens_cpu_upper_bound=bounds)
