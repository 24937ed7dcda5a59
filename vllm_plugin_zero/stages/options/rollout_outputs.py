"""What RL trainers replay: each token's experts, and the set that it was drawn from."""

from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import SamplingMaskLists
from vllm.v1.worker.gpu.sample.output import SamplingMaskTensors

from vllm_plugin_zero.executor.buffers import COUNT
from vllm_plugin_zero.executor.burst import BurstResult
from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts

# The largest `top_k` whose masks a round returns.
MAX_MASK = 256


class _TokenRows(VllmStage):
    """Keeps a row of values for each token of a burst."""

    output: torch.Tensor

    def allocate(self, like: torch.Tensor, *row: int) -> None:
        results = self.workspace.results
        self.output = like.new_zeros(len(results.data), results.most_tokens, *row)
        places = torch.arange(self.output.shape[:2].numel(), device=like.device)
        self._places = places.view(self.output.shape[:2])

    def keep(self, state: RoundState, rows: torch.Tensor) -> None:
        """Must precede the commit. A later round overwrites rejected tokens' rows."""
        size, width = state.shape.batch_size, state.shape.width
        delivered = self.workspace.results.data[:size, COUNT, None]
        places = (self._places[:size, :width] + delivered).flatten()
        self.output.flatten(0, 1)[places] = rows


class RoutedExperts(_TokenRows):
    name = "routed experts"

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.routed_experts is not None

    def set_up(self) -> None:
        assert self.engine.routed_experts is not None
        self._latest = self.engine.routed_experts
        row = self._latest(1)
        # Torch cannot index unsigned integers of 16 bits.
        self._signed = torch.int16 if row.dtype == torch.uint16 else row.dtype
        self._dtype = np.dtype(f"uint{8 * row.itemsize}")
        self.allocate(row.view(self._signed), *row.shape[1:])

    def run(self, state: RoundState) -> None:
        self.keep(state, self._latest(state.shape.tokens).view(self._signed))

    def collect(self, result: BurstResult, output: Any) -> None:
        result.routed_experts = result.by_token(output).view(self._dtype)


class SamplingMasks(_TokenRows):
    """A row holds the size of a mask, and then its token ids."""

    name = "sampling masks"

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return engine.config.model_config.return_sampling_mask

    def set_up(self) -> None:
        self._most = min(MAX_MASK, self.engine.vocab_size)
        self.allocate(self.workspace.results.data, 1 + self._most)

    def run(self, state: RoundState) -> None:
        starts, lens = self.workspace.inputs.query_start_loc, state.verdict.lens
        masks = SamplingMaskTensors.from_logits(
            state.logits, starts, lens, self._most, state.shape.width
        )
        self.keep(state, torch.cat([masks.counts[:, None], masks.token_ids], 1))

    def collect(self, result: BurstResult, output: Any) -> None:
        rows = result.by_token(output)
        # A self-check request may have no `top_k`, and so a mask too large for its row.
        counts = np.minimum(rows[:, 0], self._most)
        ids = rows[:, 1:][np.arange(self._most) < counts[:, None]]
        offsets = np.concatenate([[0], counts.cumsum()])
        result.sampling_masks = SamplingMaskLists(ids, offsets, result.starts())
