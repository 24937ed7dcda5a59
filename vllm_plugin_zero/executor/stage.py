"""One thing that a round can do, and the value that stages hand on."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from vllm_plugin_zero.executor.buffers import (
    Batch,
    ModelInputs,
    RequestTensors,
    Results,
    Verdict,
)
from vllm_plugin_zero.executor.burst import BurstResult
from vllm_plugin_zero.executor.device import Device, Graph
from vllm_plugin_zero.executor.queries import QueryInfo, QueryManager
from vllm_plugin_zero.executor.state_machine import SpecStepKind, ZeroOverheadSpecContext


class RoundShape(NamedTuple):
    batch_size: int  # With padding.
    drafts: int  # Proposed tokens that are verified for each request.
    options: frozenset[str] = frozenset()  # The optional stages, by name.

    @property
    def width(self) -> int:
        """Tokens scored for each request."""
        return self.drafts + 1

    @property
    def tokens(self) -> int:
        return self.batch_size * self.width


class Workspace(NamedTuple):
    """What all stages of an engine share. Its tensors never move."""

    device: Device
    queries: QueryManager
    context: ZeroOverheadSpecContext
    requests: RequestTensors
    inputs: ModelInputs
    batch: Batch
    results: Results


@dataclass
class RoundState:
    """What a round's stages have produced so far."""

    shape: RoundShape
    context: ZeroOverheadSpecContext
    batch: Batch  # Cut to the shape, as are the inputs.
    inputs: ModelInputs
    kinds: tuple[SpecStepKind, ...] = ()
    model_inputs: dict[str, torch.Tensor | None] = field(init=False)
    # The target's pass, which a drafter may build on.
    hidden: torch.Tensor = field(init=False)
    aux_hidden: list[torch.Tensor] | None = field(init=False)
    attention: Any = field(init=False)  # vLLM's `AttentionState`.
    # [tokens, vocabulary]. They are one tensor until `editable_logits` is called.
    raw_logits: torch.Tensor = field(init=False)
    logits: torch.Tensor = field(init=False)

    def editable_logits(self) -> torch.Tensor:
        """The logits in float32. The first caller pays for the copy."""
        if self.logits is self.raw_logits:
            self.logits = self.raw_logits.to(torch.float32, copy=True)
        return self.logits

    @property
    def verdict(self) -> Verdict:
        tokens = self.context.accepted_token_ids
        return Verdict(tokens, tokens.stride(0), self.context.accepted_lens)

    def branch(self, shape: RoundShape) -> "RoundState":
        """A copy, from which the round can be finished with other options."""
        state = copy(self)
        state.shape, state.context = shape, copy(self.context)
        return state


class Stage:
    """Only `run` is recorded: it may not read device data, nor branch on a request."""

    name: ClassVar[str]
    kinds: ClassVar[tuple[SpecStepKind, ...]] = (SpecStepKind.SCORE_DECODE,)
    # Whether it is left out of a round in which no request asks for it.
    optional: ClassVar[bool] = False
    # [batch, most tokens, ...]: copied to the host after a burst with this stage.
    output: torch.Tensor | None = None

    def plan(self, shape: RoundShape) -> None:
        """Build, outside any recording, what rounds of this shape will point at."""

    def num_proposals(self, shape: RoundShape) -> int:
        """The proposal steps with which the stage ends a round of this shape."""
        return 0

    def load(self, queries: list[QueryInfo], shape: RoundShape) -> None:
        """Gather what stays the same for all rounds of a burst."""

    def run(self, state: RoundState) -> None:
        """Launch the stage's kernels, if it has any."""

    def columns(self, queries: list[QueryInfo]) -> int | None:
        """How much of each token's output these requests need. None is all of it."""
        return None

    def collect(self, result: BurstResult, output: Any) -> None:
        """Add to the result of a burst that included the stage, in the round's order.

        The next burst reuses `output`, so keep no view of it.
        """

    def shutdown(self) -> None:
        """Release what garbage collection would not."""


class GuidingStage(Stage):
    """A stage with a host part, which acts in each round if a request asks for it."""

    def record(self, record: Callable[[Callable[[], None]], Graph]) -> None:
        """At start-up: record what the host part would otherwise launch in each round."""

    def before_scoring(self) -> None:
        """All earlier rounds have been launched. Any wait here leaves the device idle."""

    def before_sampling(self) -> None:
        """The forward pass has been launched, and hides the time spent here."""
