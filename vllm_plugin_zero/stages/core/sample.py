"""Draws each request's next token, after verifying its drafts if it has any."""

import torch
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from vllm_plugin_zero.executor.stage import RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.upstream.sampler import draft_temperature_option


class Sample(VllmStage):
    name = "sample"
    fields = ("seed",)
    trial = Trial()

    def set_up(self) -> None:
        self._ones = torch.ones_like(self.workspace.inputs.seq_lens)
        self._lens = torch.ones_like(self._ones)
        if self.engine.config.speculative_config:
            self._temperatures = draft_temperature_option(self.engine.sampler, self.fixed)

    def run(self, state: RoundState) -> None:
        context, shape = state.context, state.shape
        if shape.drafts and not self.engine.own_drafts:
            context.accepted_token_ids, context.accepted_lens = self._verify(state)
        else:
            context.accepted_token_ids = self._draw(state).view(-1, shape.width)
            lens = self._lens if shape.drafts else self._ones
            context.accepted_lens = lens[: shape.batch_size]
            if shape.drafts:
                # Each position is drawn with its own noise, as in a plain step. So the
                # tokens up to the first that differs from its draft are a plain step's.
                count_accepted = self.kernels("text_drafts").count_accepted
                count_accepted[(shape.batch_size,)](state.batch.candidates, state.verdict)
        context.accepted_seq_ids = state.batch.live_rows

    def _draw(self, state: RoundState) -> torch.Tensor:
        return gumbel_sample(
            state.logits,
            state.batch.token_rows,
            self.queries.temperature,
            self.queries.seeds,
            state.inputs.positions,
            apply_temperature="temperature" not in state.shape.options,
            is_drafting=False,
            use_fp64=self.engine.sampler.use_fp64_gumbel,
        )

    def _verify(self, state: RoundState) -> tuple[torch.Tensor, torch.Tensor]:
        """As vLLM's stock steps with the same speculative config do."""
        engine, inputs, batch = self.engine, state.inputs, state.batch
        return rejection_sample(
            state.logits,
            engine.draft_logits,
            batch.candidates,
            inputs.query_start_loc,
            inputs.positions,
            batch.rows,
            batch.token_rows,
            batch.token_steps,
            self.queries.temperature,
            self.queries.seeds,
            engine.most_drafts,
            skip_masked_vocab_blocks=state.logits is not state.raw_logits,
            use_fp64=engine.sampler.use_fp64_gumbel,
            use_block_verification=engine.block_verification,
            **self._temperatures,
        )
