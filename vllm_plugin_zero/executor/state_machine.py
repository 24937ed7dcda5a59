"""The kinds of step, their legal order, and what one step hands the next."""

from enum import IntEnum

import torch


class SpecStepKind(IntEnum):
    KIND_DEFAULT = 0
    PREFILL = 1
    FIRST_PROPOSAL = 2
    OTHER_PROPOSAL = 3
    SCORE_DECODE = 4


class ZeroOverheadSpecContext:
    """A round's state machine. Its tensors never leave the device."""

    def __init__(self, proposed_token_ids: torch.Tensor) -> None:
        """`proposed_token_ids` is [rows, K], and K is 0 without speculation."""
        rows, self.num_speculative_tokens = proposed_token_ids.shape
        self.step_kind = self.last_step_kind = SpecStepKind.KIND_DEFAULT
        # Proposal steps since the target last ran.
        self.num_proposals = 0

        # Indexed by request row. Ids past a row's length are filler, or -1.
        self.proposed_token_ids = proposed_token_ids
        self.proposal_lens = proposed_token_ids.new_zeros(rows, dtype=torch.int32)
        # For drafts that follow a match in earlier text: its length.
        self.matches = torch.zeros_like(self.proposal_lens)
        # In batch order, and set by each SCORE_DECODE.
        self.accepted_token_ids = proposed_token_ids.new_empty(0, 1)
        self.accepted_lens = self.proposal_lens.new_empty(0)
        self.accepted_seq_ids = proposed_token_ids.new_empty(0)

    def advance(self, kind: SpecStepKind) -> None:
        if kind not in (legal := self._legal_steps()):
            raise RuntimeError(
                f"{kind.name} cannot follow {self.step_kind.name} with "
                f"K={self.num_speculative_tokens}; the next step must be "
                + " or ".join(step.name for step in legal)
            )
        proposing = kind in (SpecStepKind.FIRST_PROPOSAL, SpecStepKind.OTHER_PROPOSAL)
        self.num_proposals = self.num_proposals + 1 if proposing else 0
        self.last_step_kind, self.step_kind = self.step_kind, kind

    def next_kind(self, proposals: int) -> SpecStepKind:
        """The step that comes next, in rounds that each propose this many tokens."""
        legal = self._legal_steps()
        if self.num_proposals < proposals and SpecStepKind.OTHER_PROPOSAL in legal:
            return SpecStepKind.OTHER_PROPOSAL
        return legal[0]

    def follow_prefill(self) -> None:
        """Walk through a stock prefill step, which also proposes."""
        self.advance(SpecStepKind.PREFILL)
        while self.num_proposals < self.num_speculative_tokens:
            self.advance(self.next_kind(self.num_speculative_tokens))

    def reset(self) -> None:
        self.step_kind = self.last_step_kind = SpecStepKind.KIND_DEFAULT
        self.num_proposals = 0

    def _legal_steps(self) -> list[SpecStepKind]:
        if self.step_kind == SpecStepKind.KIND_DEFAULT:
            return [SpecStepKind.PREFILL]
        if self.num_speculative_tokens and not self.num_proposals:
            return [SpecStepKind.FIRST_PROPOSAL]
        legal = [SpecStepKind.SCORE_DECODE, SpecStepKind.PREFILL]
        if self.num_proposals < self.num_speculative_tokens:
            legal.append(SpecStepKind.OTHER_PROPOSAL)
        return legal
