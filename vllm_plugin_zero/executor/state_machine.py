"""The kinds of step, their legal order, and what one step hands the next."""

from enum import IntEnum

import torch


class SpecStepKind(IntEnum):
    KIND_DEFAULT = 0
    PREFILL = 1
    FIRST_PROPOSAL = 2
    OTHER_PROPOSAL = 3
    SCORE_DECODE = 4


def round_kinds(proposals: int) -> list[SpecStepKind]:
    """The steps of a round that ends by proposing this many tokens."""
    drafting = [SpecStepKind.FIRST_PROPOSAL, *[SpecStepKind.OTHER_PROPOSAL] * proposals]
    return [SpecStepKind.SCORE_DECODE, *drafting[:proposals]]


class ZeroOverheadSpecContext:
    """One executor's state machine. Its tensors never leave the device."""

    def __init__(self, proposed_token_ids: torch.Tensor) -> None:
        """`proposed_token_ids` is [rows, K], and K is 0 without speculation."""
        rows, self.num_speculative_tokens = proposed_token_ids.shape
        self.step_kind = self.last_step_kind = SpecStepKind.KIND_DEFAULT
        # Proposal steps since the target last ran.
        self.num_proposals = 0

        # Indexed by request row. Ids past a row's length are filler, or -1.
        self.proposed_token_ids = proposed_token_ids
        self.proposal_lens = proposed_token_ids.new_zeros(rows, dtype=torch.int32)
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

    def follow_prefill(self) -> None:
        """Walk through a stock prefill step, which also proposes."""
        self.advance(SpecStepKind.PREFILL)
        for kind in round_kinds(self.num_speculative_tokens)[1:]:
            self.advance(kind)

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
