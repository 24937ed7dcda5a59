"""The served model, as a round runs it: vLLM's own forward, logits and sampler."""

from typing import Any

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample import gumbel

from vllm_plugin_zero.engine.attention import StaticAttention, map_block_tables
from vllm_plugin_zero.executor.buffers import Batch, ModelInputs, RequestTensors
from vllm_plugin_zero.executor.queries import QueryManager
from vllm_plugin_zero.executor.shapes import RoundShape


class VllmTarget:
    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self.vocab_size: int = runner.vocab_size
        states, buffers = runner.req_states, runner.input_buffers
        self.requests = RequestTensors(
            num_computed=states.num_computed_tokens.gpu,
            total_len=states.total_len.gpu,
            last_sampled=states.last_sampled_tokens,
            token_ids=states.all_token_ids.gpu,
            draft_tokens=states.draft_tokens,
        )
        self.inputs = ModelInputs(*(getattr(buffers, f) for f in ModelInputs._fields))
        self.attention = StaticAttention(runner, buffers, runner.attn_groups)
        self._ones = torch.ones_like(buffers.seq_lens)
        # What the model last returned, for the drafter that follows in the round.
        self.model_output: Any = None

    def plan(self, shape: RoundShape) -> None:
        self.attention.plan(shape.rows, shape.width)

    def load_batch(self, members: torch.Tensor, shape: RoundShape) -> None:
        tables = self._runner.block_tables
        tables.gather_block_tables(
            members, shape.rows, num_computed_tokens=self.requests.num_computed
        )
        map_block_tables(tables, self._runner.attn_groups, shape.rows)

    def score(self, batch: Batch, shape: RoundShape) -> torch.Tensor:
        runner, inputs, tokens = self._runner, self.inputs, shape.tokens
        positions = inputs.positions[:tokens]
        attention = self.attention.refresh(
            batch.live_rows[: shape.rows], positions, shape.width
        )
        with set_forward_context(
            attention.attn_metadata,
            runner.vllm_config,
            num_tokens=tokens,
            slot_mapping=attention.slot_mappings,
            is_padding=inputs.is_padding[:tokens],
        ):
            hidden = runner.model(
                input_ids=inputs.input_ids[:tokens],
                positions=positions,
                inputs_embeds=None,
                intermediate_tensors=None,
            )
        logits = runner.model_state.compute_sample_logits(hidden)
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, -torch.inf)
        return logits

    def verify(
        self, logits: torch.Tensor, batch: Batch, queries: QueryManager, shape: RoundShape
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # vLLM's Sampler branches on host arrays, so its kernels are called directly.
        rows = batch.token_rows[: shape.tokens]
        if shape.filtered:
            logits = logits.float()
            gumbel.apply_temperature(logits, rows, queries.temperature)
            logits = apply_top_k_top_p(logits, queries.top_k[rows], queries.top_p[rows])
        sampled = gumbel.gumbel_sample(
            logits,
            rows,
            queries.temperature,
            queries.seeds,
            self.inputs.positions[: shape.tokens],
            apply_temperature=not shape.filtered,
            is_drafting=False,
            use_fp64=self._runner.sampler.use_fp64_gumbel,
        )
        return sampled.view(-1, 1), self._ones[: shape.rows]
