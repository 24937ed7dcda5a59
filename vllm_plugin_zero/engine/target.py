"""The served model, as a round runs it: vLLM's own forward, logits and sampler."""

from typing import NamedTuple

import torch
from vllm.forward_context import set_forward_context
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin_zero.engine.attention import StaticAttention, map_block_tables
from vllm_plugin_zero.engine.sampling import RoundSampler
from vllm_plugin_zero.executor.buffers import Batch, ModelInputs, RequestTensors, Verdict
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
            token_counts=runner.sampler.penalties_state.output_bin_counts,
        )
        self.inputs = ModelInputs(*(getattr(buffers, f) for f in ModelInputs._fields))
        self._attention = StaticAttention(runner, buffers, runner.attn_groups)
        self._sampler = RoundSampler(runner)
        self.num_logprobs = self._sampler.num_logprobs

    def plan(self, shape: RoundShape) -> None:
        self._attention.plan(shape.rows, shape.width)
        self._sampler.plan(shape)

    def load_batch(self, members: torch.Tensor, shape: RoundShape) -> None:
        tables = self._runner.block_tables
        tables.gather_block_tables(
            members, shape.rows, num_computed_tokens=self.requests.num_computed
        )
        map_block_tables(tables, self._runner.attn_groups, shape.rows)
        self._sampler.load_batch(shape)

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
    ) -> Verdict:
        return self._sampler.verify(logits, batch, queries, shape)
