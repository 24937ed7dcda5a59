"""The served model, as a round runs it: vLLM's own forward, logits and sampler."""

from typing import NamedTuple

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from vllm_plugin_zero.engine.attention import StaticAttention, map_block_tables
from vllm_plugin_zero.executor.buffers import Batch, ModelInputs, RequestTensors
from vllm_plugin_zero.executor.queries import QueryManager
from vllm_plugin_zero.executor.shapes import RoundShape


class ScoringPass(NamedTuple):
    hidden: torch.Tensor
    aux_hidden: list[torch.Tensor] | None
    attention: AttentionState


class VllmTarget:
    # For the drafter that follows in the same round.
    last_pass: ScoringPass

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
        self._attention = StaticAttention(runner, buffers, runner.attn_groups)
        self._ones = torch.ones_like(buffers.seq_lens)
        # For each shape, every scored token's place within its row.
        self._steps: dict[RoundShape, torch.Tensor] = {}

    def plan(self, shape: RoundShape) -> None:
        self._attention.plan(shape.rows, shape.width)
        steps = torch.arange(shape.width, dtype=torch.int32, device=self._runner.device)
        self._steps[shape] = steps.repeat(shape.rows)

    def load_batch(self, members: torch.Tensor, shape: RoundShape) -> None:
        tables = self._runner.block_tables
        tables.gather_block_tables(
            members, shape.rows, num_computed_tokens=self.requests.num_computed
        )
        map_block_tables(tables, self._runner.attn_groups, shape.rows)

    def score(self, batch: Batch, shape: RoundShape) -> torch.Tensor:
        runner, inputs, tokens = self._runner, self.inputs, shape.tokens
        positions = inputs.positions[:tokens]
        attention = self._attention.refresh(
            batch.live_rows[: shape.rows], positions, shape.width
        )
        with set_forward_context(
            attention.attn_metadata,
            runner.vllm_config,
            num_tokens=tokens,
            slot_mapping=attention.slot_mappings,
            is_padding=inputs.is_padding[:tokens],
        ):
            output = runner.model(
                input_ids=inputs.input_ids[:tokens],
                positions=positions,
                inputs_embeds=None,
                intermediate_tensors=None,
            )
        hidden, aux = output if runner.use_aux_hidden_state_outputs else (output, None)
        self.last_pass = ScoringPass(hidden, aux, attention)
        logits = runner.model_state.compute_sample_logits(hidden)
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, -torch.inf)
        return logits

    def verify(
        self, logits: torch.Tensor, batch: Batch, queries: QueryManager, shape: RoundShape
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # vLLM's Sampler branches on host arrays, so its kernels are called directly.
        runner, rows = self._runner, batch.token_rows[: shape.tokens]
        positions = self.inputs.positions[: shape.tokens]
        if shape.filtered:
            logits = logits.float()
            gumbel.apply_temperature(logits, rows, queries.temperature)
            logits = apply_top_k_top_p(logits, queries.top_k[rows], queries.top_p[rows])
        if shape.drafts:
            return rejection_sample(
                logits,
                runner.speculator.draft_logits,
                batch.candidates[: shape.tokens],
                self.inputs.query_start_loc[: shape.rows + 1],
                positions,
                batch.rows[: shape.rows],
                rows,
                self._steps[shape],
                queries.temperature,
                queries.seeds,
                runner.num_speculative_steps,
                use_fp64=runner.sampler.use_fp64_gumbel,
                skip_masked_vocab_blocks=shape.filtered,
            )
        sampled = gumbel.gumbel_sample(
            logits,
            rows,
            queries.temperature,
            queries.seeds,
            positions,
            apply_temperature=not shape.filtered,
            is_drafting=False,
            use_fp64=runner.sampler.use_fp64_gumbel,
        )
        return sampled.view(-1, 1), self._ones[: shape.rows]
