"""What all drafters share."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_plugin_zero.executor import SpecStepKind
from vllm_plugin_zero.executor.queries import Query
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import RoundState, Workspace
from vllm_plugin_zero.stages.core.attention import StaticAttention, map_block_tables
from vllm_plugin_zero.stages.core.base import BatchStage
from vllm_plugin_zero.stages.core.parts import EngineParts
from vllm_plugin_zero.stages.core.seeded import Seeded
from vllm_plugin_zero.stages.drafters.draft_head import DraftHead
from vllm_plugin_zero.upstream.sampler import draft_temperature


@dataclass(frozen=True)
class DrafterParts:
    """What only a drafter may touch of vLLM's model runner."""

    speculator: BaseSpeculator
    context: Callable[[], AbstractContextManager[object]]  # For the draft model's passes.
    head: DraftHead | None
    next_prefill_tokens: torch.Tensor


class Drafter(BatchStage):
    """By default, the first proposal step yields all K drafts."""

    name = "drafter"
    kinds = SpecStepKind.FIRST_PROPOSAL, SpecStepKind.OTHER_PROPOSAL
    one_pass: ClassVar[bool] = True

    def __init__(
        self, engine: EngineParts, workspace: Workspace, parts: DrafterParts
    ) -> None:
        self.parts, self.speculator = parts, parts.speculator
        super().__init__(engine, workspace)

    def num_proposals(self, shape: RoundShape) -> int:
        """Tokens proposed at the end of a round of this shape: at least one."""
        return self.engine.most_drafts

    def propose(self, state: RoundState, scored: InputBatch) -> None:
        """Run the current proposal step. `scored` is the batch that the target ran."""
        raise NotImplementedError

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The latest drafts in batch order, and their lengths if some are filler."""
        raise NotImplementedError

    def run(self, state: RoundState) -> None:
        if not self.one_pass or state.context.step_kind == SpecStepKind.FIRST_PROPOSAL:
            self.propose(state, self.input_batch(state.shape, state.batch.rows))
        if (count := state.context.num_proposals) == self.num_proposals(state.shape):
            self.publish(state.batch.live_rows, count)

    def publish(self, rows: torch.Tensor, count: int) -> None:
        """Hand the latest `count` proposals to the next round. The rest become -1."""
        drafts, lens = self.proposals(rows)
        self.kernels("drafter").publish[(len(rows),)](
            rows, drafts, lens, count, self.requests, self.workspace.context.proposal_lens
        )


class ModelDrafter(Drafter):
    """A drafter with a model and a KV cache.

    `Speculator.propose` builds metadata on the host and replays graphs of its own, so
    rounds call the passes that those graphs hold.
    """

    def set_up(self) -> None:
        super().set_up()
        self.temperature = self.fixed(draft_temperature(self.engine.sampler))

    def run(self, state: RoundState) -> None:
        head = None if Seeded.name in state.shape.options else self.parts.head
        with self.parts.context(), head.in_use() if head else nullcontext():
            super().run(state)

    def load(self, queries: Sequence[Query], shape: RoundShape) -> None:
        map_block_tables(self.engine.block_tables, self.speculator.attn_groups)

    def proposals(self, rows: torch.Tensor) -> tuple[torch.Tensor, None]:
        return self.speculator.draft_tokens, None

    def own_attention(self, slots: torch.Tensor | None = None) -> StaticAttention:
        buffers, groups = self.speculator.input_buffers, self.speculator.attn_groups
        return StaticAttention(self.engine, buffers, groups, slots)

    def target_hidden(self, state: RoundState) -> torch.Tensor:
        return get_drafter_hidden_states(self.engine.model, state.hidden)
