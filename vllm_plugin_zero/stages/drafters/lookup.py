"""Replaces a model's drafts where a request is repeating its own earlier text."""

import torch

from vllm_plugin_zero.stages.core.base import VllmStage

# A shorter match predicts worse than the model does. Up to the longest, length decides
# between matches.
_SHORTEST_MATCH, _LONGEST_MATCH = 12, 16


class Lookup:
    def __init__(self, drafter: VllmStage) -> None:
        self._workspace = drafter.workspace
        self._allowed = drafter.queries.add_table(torch.int32, drafter.may_replace_drafts)

    def replace_drafts(self, rows: torch.Tensor, count: int) -> None:
        """With what followed the match. If that is too short, it repeats."""
        requests, matches = self._workspace.requests, (_SHORTEST_MATCH, _LONGEST_MATCH)
        kernels = self._workspace.device.kernels("lookup")
        kernels.look_up(rows, self._allowed, requests, count, *matches)
