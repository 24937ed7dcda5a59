"""What all drafters share."""

from dataclasses import replace

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_plugin_zero.executor import SpecStepKind
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.base import VllmStage


class Drafter(VllmStage):
    name = "drafter"
    kinds = SpecStepKind.FIRST_PROPOSAL, SpecStepKind.OTHER_PROPOSAL

    def set_up(self) -> None:
        self.speculator = self.runner.speculator
        self._input_batches: dict[tuple[int, int], InputBatch] = {}

    def num_proposals(self, shape: RoundShape) -> int:
        """Tokens proposed at the end of a round of this shape: at least one."""
        raise NotImplementedError

    def propose(self, state: RoundState) -> None:
        """Run the proposal step that the state machine is in."""
        raise NotImplementedError

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The latest drafts in batch order, and their lengths if some are filler."""
        raise NotImplementedError

    def plan(self, shape: RoundShape) -> None:
        self._input_batches[shape[:2]] = InputBatch.make_dummy(
            shape.batch_size, shape.tokens, self.runner.input_buffers
        )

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

    def input_batch(self, state: RoundState) -> InputBatch:
        """The round's scoring pass, in the form that speculators take."""
        return replace(self._input_batches[state.shape[:2]], idx_mapping=state.batch.rows)
