"""What all drafters share."""

import torch
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_plugin_zero.executor import SpecStepKind
from vllm_plugin_zero.executor.stage import RoundShape, RoundState
from vllm_plugin_zero.stages.core.attention import fresh
from vllm_plugin_zero.stages.core.base import BatchStage
from vllm_plugin_zero.upstream.sampler import draft_temperature


class Drafter(BatchStage):
    """By default, the first proposal step yields all K drafts."""

    name = "drafter"
    kinds = SpecStepKind.FIRST_PROPOSAL, SpecStepKind.OTHER_PROPOSAL

    def set_up(self) -> None:
        super().set_up()
        self.speculator = self.engine.speculator
        self._temperature = self.fixed(draft_temperature(self.engine.sampler))

    def num_proposals(self, shape: RoundShape) -> int:
        return self.engine.most_drafts

    def propose(self, state: RoundState, count: int) -> None:
        """The first `count` drafts, by the call that a stock step makes."""
        self.speculator.propose(
            self.input_batch(state.shape, state.batch.rows),
            *fresh(state.attention),
            get_drafter_hidden_states(self.engine.model, state.hidden),
            state.aux_hidden,
            num_sampled=state.context.accepted_lens,
            num_rejected=state.batch.num_rejected,
            last_sampled=self.requests.last_sampled,
            next_prefill_tokens=self.engine.next_prefill_tokens,
            temperature=self._temperature,
            seeds=self.queries.seeds,
            is_profile=True,  # So that it replays no graph of its own.
            num_speculative_tokens=count,
        )

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The latest drafts in batch order, and their lengths if some are filler."""
        return self.speculator.draft_tokens, None

    def step(self, state: RoundState) -> None:
        if state.context.step_kind == SpecStepKind.FIRST_PROPOSAL:
            self.propose(state, self.engine.most_drafts)

    def run(self, state: RoundState) -> None:
        self.step(state)
        if (count := state.context.num_proposals) == self.num_proposals(state.shape):
            self.publish(state.context.accepted_seq_ids, count)

    def publish(self, rows: torch.Tensor, count: int) -> None:
        """Hand the latest `count` proposals to the next round. The rest become -1."""
        drafts, lens = self.proposals(rows)
        self.kernels("drafter").publish[(len(rows),)](
            rows, drafts, lens, count, self.requests, self.workspace.context.proposal_lens
        )
