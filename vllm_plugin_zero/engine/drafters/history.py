"""Drafters that look their proposals up in earlier tokens."""

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin_zero.engine.drafters.base import SpeculatorDrafter
from vllm_plugin_zero.engine.target import VllmTarget
from vllm_plugin_zero.executor import (
    QueryManager,
    SpecStepKind,
    ZeroOverheadSpecContext,
)
from vllm_plugin_zero.executor.buffers import Batch, NgramArgs
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.shapes import RoundShape


class HistoryDrafter(SpeculatorDrafter):
    """One lookup yields all K tokens, so the other proposal steps launch nothing."""

    def num_proposals(self, shape: RoundShape) -> int:
        return self.speculator.num_speculative_steps

    def propose(
        self,
        context: ZeroOverheadSpecContext,
        batch: Batch,
        queries: QueryManager,
        shape: RoundShape,
    ) -> None:
        if context.step_kind != SpecStepKind.FIRST_PROPOSAL:
            return
        self.speculator.propose(
            self.input_batch(batch, shape),
            attn_metadata=None,
            slot_mappings=None,
            last_hidden_states=None,
            aux_hidden_states=None,
            num_sampled=context.accepted_lens,
            num_rejected=batch.num_rejected,
            last_sampled=self.target.requests.last_sampled,
            next_prefill_tokens=None,
            temperature=queries.temperature,
            seeds=queries.seeds,
        )


class SuffixDrafter(HistoryDrafter):
    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.speculator.drafts, self.speculator.num_valid


class NgramDrafter(HistoryDrafter):
    def __init__(
        self, runner: GPUModelRunner, target: VllmTarget, device: Device
    ) -> None:
        super().__init__(runner, target, device)
        self._lens = torch.zeros_like(target.requests.total_len)

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        speculator = self.speculator
        args = NgramArgs(
            live_rows=rows,
            scores=speculator.scratch,
            total_len=self.target.requests.total_len,
            lens=self._lens,
            num_scores=speculator.n_blocks,
            radix=speculator.max_model_len + 1,
        )
        self.device.measure_ngram(len(rows), args)
        return speculator.drafts, self._lens
