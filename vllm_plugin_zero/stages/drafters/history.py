"""Drafters that look their proposals up in earlier tokens."""

import torch

from vllm_plugin_zero.stages.drafters.base import Drafter


class SuffixDrafter(Drafter):
    def set_up(self) -> None:
        super().set_up()
        # vLLM does not say how long its match is, but a longer one gets more drafts.
        context = self.workspace.context
        context.matches = context.proposal_lens

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.speculator.drafts, self.speculator.num_valid


class NgramDrafter(Drafter):
    """vLLM's lookup pads its drafts with filler and does not say how much.

    So a kernel counts the tokens that follow the best match. It finds that match in the
    lookup's scores, which are `length * radix + position + 1`, or 0 for no match.
    """

    def set_up(self) -> None:
        super().set_up()
        self._lens = torch.zeros_like(self.requests.total_len)

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        speculator = self.speculator
        self.kernels("drafter").measure_ngram[(len(rows),)](
            rows,
            speculator.scratch,
            self.requests.total_len,
            self._lens,
            self.workspace.context.matches,
            speculator.n_blocks,
            speculator.max_model_len + 1,
        )
        return speculator.drafts, self._lens
