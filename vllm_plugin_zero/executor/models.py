"""What a round needs from the target model and from a drafter."""

from typing import Protocol

import torch

from vllm_plugin_zero.executor.buffers import Batch, ModelInputs, RequestTensors, Verdict
from vllm_plugin_zero.executor.queries import QueryManager
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.state_machine import ZeroOverheadSpecContext


class Target(Protocol):
    """The served model. `score` and `verify` are recorded: no host reads."""

    vocab_size: int
    num_logprobs: int
    requests: RequestTensors
    inputs: ModelInputs

    def plan(self, shape: RoundShape) -> None:
        """Build, outside any recording, what rounds of this shape will point at."""

    def load_batch(self, members: torch.Tensor, shape: RoundShape) -> None:
        """Gather the KV blocks of a burst's rows, once for all its rounds."""

    def score(self, batch: Batch, shape: RoundShape) -> torch.Tensor:
        """Run the model on `inputs`. Returns logits, [shape.tokens, vocabulary]."""

    def verify(
        self, logits: torch.Tensor, batch: Batch, queries: QueryManager, shape: RoundShape
    ) -> Verdict:
        """Process the logits, check the drafts against them, and sample."""


class Drafter(Protocol):
    """A source of proposals. `propose` and `proposals` are recorded."""

    def plan(self, shape: RoundShape) -> None:
        """As `Target.plan`."""

    def load_batch(self) -> None:
        """Follow `Target.load_batch`."""

    def num_proposals(self, shape: RoundShape) -> int:
        """Tokens proposed at the end of a round of this shape: at least one."""

    def propose(
        self,
        context: ZeroOverheadSpecContext,
        batch: Batch,
        queries: QueryManager,
        shape: RoundShape,
    ) -> None:
        """Run the proposal step that `context` is in."""

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The latest drafts in batch order, and their lengths if some are filler."""
