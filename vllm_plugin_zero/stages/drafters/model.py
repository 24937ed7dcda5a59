"""Drafters with a model and a KV cache."""

from contextlib import nullcontext
from functools import partial
from typing import Any

from vllm_plugin_zero.executor import SpecStepKind
from vllm_plugin_zero.executor.queries import QueryInfo
from vllm_plugin_zero.executor.stage import RoundShape, RoundState
from vllm_plugin_zero.hijack import Original, hijacked
from vllm_plugin_zero.stages.core.attention import StaticAttention, map_block_tables
from vllm_plugin_zero.stages.drafters.base import Drafter
from vllm_plugin_zero.stages.drafters.draft_head import SEEDED
from vllm_plugin_zero.upstream import speculator as passes


class ModelDrafter(Drafter):
    def set_up(self) -> None:
        super().set_up()
        buffers, groups = self.speculator.input_buffers, self.speculator.attn_groups
        self.attention = StaticAttention(self.engine, buffers, groups)

    def load(self, queries: list[QueryInfo], shape: RoundShape) -> None:
        map_block_tables(self.engine.block_tables, self.speculator.attn_groups)

    def run(self, state: RoundState) -> None:
        head = None if SEEDED in state.shape.options else self.engine.draft_head
        with self.engine.draft_context(), head.in_use() if head else nullcontext():
            super().run(state)

    def propose(self, state: RoundState, count: int) -> None:
        rows = state.context.accepted_seq_ids
        with passes.recordable(self.speculator, rows, self.attention.follow):
            super().propose(state, count)


class EagleDrafter(ModelDrafter):
    """EAGLE, EAGLE-3 or MTP: a pass for each draft, the first on the target's batch."""

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        self.attention.plan(shape.batch_size, 1)

    def num_proposals(self, shape: RoundShape) -> int:
        # The first pass is never skipped: it keeps the draft's KV cache whole.
        return max(shape.drafts, 1)

    def step(self, state: RoundState) -> None:
        if state.context.step_kind == SpecStepKind.FIRST_PROPOSAL:
            return self.propose(state, 1)
        speculator, (size, drafts, _) = self.speculator, state.shape
        speculator.current_draft_step.fill_(step := state.context.num_proposals - 1)
        if step == 1:
            scored = self.input_batch(state.shape, state.batch.rows)
            passes.begin_decode_passes(speculator, scored, state.batch.num_rejected)
        # Gemma 4's head reads the target's KV cache, and stays at one position.
        if step == 1 or speculator.advance_draft_positions:
            self._metadata = self.attention.refresh(state.context.accepted_seq_ids, 1)
        passes.run_decode_pass(speculator, size, self._metadata, drafts)
        if step == drafts - 1:
            speculator.on_multi_step_decode_end(size)


class DraftModelDrafter(EagleDrafter):
    """A separate model, whose first pass also takes the newly sampled token."""

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        slots = self.speculator.expanded_slot_mappings
        self.attention.plan(shape.batch_size, shape.width + 1, slots)


class MultiModuleDrafter(ModelDrafter):
    """MTP heads with a module for each draft, all of which read the same positions."""

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        self.attention.plan(shape.batch_size, shape.width)


class BlockDrafter(ModelDrafter):
    """DFlash, DSpark and their kin, which draft a whole block of tokens in one pass."""

    def plan(self, shape: RoundShape) -> None:
        super().plan(shape)
        size, width = shape.batch_size, self.speculator.num_query_per_req
        if (size, width) not in self.attention.states:
            self.attention.keep(size, width, passes.plan_block(self.speculator, size))

    def propose(self, state: RoundState, count: int) -> None:
        void, reason = partial(self._void, state), "write no KV for a finished request"
        name = "prepare_context_anchor"  # The first call once the inputs are made.
        with hijacked(self.speculator, name, void, mode="wrap", reason=reason):
            super().propose(state, count)

    def _void(self, state: RoundState, original: Original, *args: Any) -> None:
        """vLLM's kernel for the inputs cannot skip a request. A finished one is at
        position 0, and would overwrite its prompt's keys, which others may share."""
        own, rows = self.speculator, state.batch.live_rows
        void = self.kernels("drafter").void_finished[(len(rows),)]
        for index, group in enumerate(own.draft_kv_cache_group_ids):
            void(rows, passes.context_slots(own)[index], state.shape.width)
            void(rows, own.block_tables.slot_mappings[group], own.num_query_per_req)
        void(rows, own.sample_idx_mapping, own.num_speculative_steps)
        original(*args)
