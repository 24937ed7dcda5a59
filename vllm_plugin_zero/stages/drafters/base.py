"""What all drafters share."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import ClassVar

import torch

from vllm_plugin_zero.executor import SpecStepKind
from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.attention import map_block_tables
from vllm_plugin_zero.stages.core.base import BatchStage
from vllm_plugin_zero.stages.core.seeded import Seeded
from vllm_plugin_zero.upstream.sampler import draft_temperature


class Drafter(BatchStage):
    """By default, the first proposal step yields all K drafts."""

    name = "drafter"
    kinds = SpecStepKind.FIRST_PROPOSAL, SpecStepKind.OTHER_PROPOSAL
    one_pass: ClassVar[bool] = True

    def set_up(self) -> None:
        super().set_up()
        self.speculator = self.runner.speculator

    def num_proposals(self, shape: RoundShape) -> int:
        """Tokens proposed at the end of a round of this shape: at least one."""
        return self.speculator.num_speculative_steps

    def propose(self, state: RoundState) -> None:
        """Run the proposal step that the state machine is in."""
        raise NotImplementedError

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The latest drafts in batch order, and their lengths if some are filler."""
        raise NotImplementedError

    def run(self, state: RoundState) -> None:
        if not self.one_pass or state.context.step_kind == SpecStepKind.FIRST_PROPOSAL:
            self.propose(state)
        if (count := state.context.num_proposals) == self.num_proposals(state.shape):
            self.publish(state.batch.live_rows, count)

    def publish(self, rows: torch.Tensor, count: int) -> None:
        """Hand the latest `count` proposals to the next round. The rest become -1."""
        workspace, (drafts, lens) = self.workspace, self.proposals(rows)
        workspace.device.kernels("drafter").publish(
            rows, drafts, lens, count, workspace.requests, workspace.context.proposal_lens
        )


class ModelDrafter(Drafter):
    """One with a model and a KV cache.

    `Speculator.propose` builds metadata on the host and replays graphs of its own, so
    rounds call the passes that those graphs hold.
    """

    def set_up(self) -> None:
        super().set_up()
        self.temperature = self.fixed(draft_temperature(self.runner.sampler))

    def run(self, state: RoundState) -> None:
        head, shape = self.runner.draft_head, state.shape
        cheap = head is not None and Seeded.name not in shape.options
        with head.in_use() if cheap else nullcontext():
            super().run(state)

    def load(self, queries: Sequence[Query], shape: RoundShape) -> None:
        map_block_tables(self.runner.block_tables, self.speculator.attn_groups)

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, None]:
        return self.speculator.draft_tokens, None
