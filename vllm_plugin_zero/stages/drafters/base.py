"""What all drafters share."""

import torch

from vllm_plugin_zero.executor import SpecStepKind
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.base import BatchStage


class Drafter(BatchStage):
    name = "drafter"
    kinds = SpecStepKind.FIRST_PROPOSAL, SpecStepKind.OTHER_PROPOSAL

    def set_up(self) -> None:
        super().set_up()
        self.speculator = self.runner.speculator

    def num_proposals(self, shape: RoundShape) -> int:
        """Tokens proposed at the end of a round of this shape: at least one."""
        raise NotImplementedError

    def propose(self, state: RoundState) -> None:
        """Run the proposal step that the state machine is in."""
        raise NotImplementedError

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The latest drafts in batch order, and their lengths if some are filler."""
        raise NotImplementedError

    def run(self, state: RoundState) -> None:
        self.propose(state)
        if (count := state.context.num_proposals) == self.num_proposals(state.shape):
            self.publish(state.batch.live_rows, count)

    def publish(self, rows: torch.Tensor, count: int) -> None:
        """Hand the latest `count` proposals to the next round. The rest become -1."""
        workspace, (drafts, lens) = self.workspace, self.proposals(rows)
        workspace.device.kernels("drafter").publish(
            rows, drafts, lens, count, workspace.requests, workspace.context.proposal_lens
        )
