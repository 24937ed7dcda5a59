"""Drafters that look their proposals up in earlier tokens."""

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.drafters.base import Drafter


class HistoryDrafter(Drafter):
    def propose(self, state: RoundState, scored: InputBatch) -> None:
        self.speculator.propose(
            scored,
            attn_metadata=None,
            slot_mappings=None,
            last_hidden_states=None,
            aux_hidden_states=None,
            num_sampled=state.context.accepted_lens,
            num_rejected=state.batch.num_rejected,
            last_sampled=self.requests.last_sampled,
            next_prefill_tokens=None,
            temperature=self.queries.temperature,
            seeds=self.queries.seeds,
        )


class SuffixDrafter(HistoryDrafter):
    def set_up(self) -> None:
        super().set_up()
        # vLLM does not say how long its match is, but a longer one gets more drafts.
        context = self.workspace.context
        context.matches = context.proposal_lens

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.speculator.drafts, self.speculator.num_valid


class NgramDrafter(HistoryDrafter):
    """vLLM's lookup pads its drafts with filler and does not say how much.

    So a kernel counts the tokens that follow the best match. It finds that match in the
    lookup's scores, which are `length * radix + position + 1`, or 0 for no match.
    """

    def set_up(self) -> None:
        super().set_up()
        self._lens = torch.zeros_like(self.requests.total_len)

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        speculator = self.speculator
        self.kernels("ngram").measure_ngram[(len(rows),)](
            rows,
            speculator.scratch,
            self.requests.total_len,
            self._lens,
            self.workspace.context.matches,
            speculator.n_blocks,
            speculator.max_model_len + 1,
        )
        return speculator.drafts, self._lens
