"""vLLM's sampling pipeline, without the host branches that a recording would fix."""

import torch
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.bad_words import apply_bad_words
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample
from vllm.v1.worker.gpu.sample.logit_bias import apply_logit_bias
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.penalties import apply_penalties
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from vllm_plugin_zero.executor.buffers import Batch, Logprobs, Verdict
from vllm_plugin_zero.executor.queries import QueryManager
from vllm_plugin_zero.executor.shapes import MAX_LOGPROBS, RoundShape, Sampling


class RoundSampler:
    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner, sampler = runner, runner.sampler
        self._bias, self._penalties, self._bad_words = sampler.logits_processors
        self.num_logprobs = min(MAX_LOGPROBS, runner.vocab_size)
        self._ones = torch.ones_like(runner.input_buffers.seq_lens)
        # For each shape, every scored token's place within its row.
        self._steps: dict[RoundShape, torch.Tensor] = {}
        # vLLM moves these at each admission, so recordings read copies that stay put.
        self._sources = {
            name: getattr(state, name)
            for state, names in (
                (sampler.sampling_states, ["min_p"]),
                (self._bias, ["num_allowed_token_ids", "num_logit_bias"]),
                (self._bias, ["min_lens", "num_stop_token_ids"]),
                (self._penalties, ["repetition_penalty", "frequency_penalty"]),
                (self._penalties, ["presence_penalty"]),
                (self._bad_words, ["num_bad_words"]),
            )
            for name in names
        }
        self._fixed = {name: source.gpu.clone() for name, source in self._sources.items()}
        self._copied: torch.Tensor | None = None

    def plan(self, shape: RoundShape) -> None:
        steps = torch.arange(shape.width, dtype=torch.int32, device=self._runner.device)
        self._steps[shape] = steps.repeat(shape.rows)

    def load_batch(self, shape: RoundShape) -> None:
        latest = self._sources["min_p"].gpu  # They all move together.
        if shape.sampling == Sampling.FULL and latest is not self._copied:
            self._copied = latest
            for name, source in self._sources.items():
                self._fixed[name].copy_(source.gpu)

    def verify(
        self, logits: torch.Tensor, batch: Batch, queries: QueryManager, shape: RoundShape
    ) -> Verdict:
        processed, rows = logits, batch.token_rows[: shape.tokens]
        full = shape.sampling == Sampling.FULL
        if shape.sampling != Sampling.PLAIN:
            processed = logits.to(torch.float32, copy=full)
            if full:
                self._apply_options(processed, batch, queries, shape)
            apply_temperature(processed, rows, queries.temperature)
            if full:
                apply_min_p(processed, rows, self._fixed["min_p"])
            processed = apply_top_k_top_p(
                processed, queries.top_k[rows], queries.top_p[rows]
            )
        tokens, counts = self._draw(processed, batch, queries, shape)
        if not full:
            return Verdict(tokens, counts, None)

        mode = self._runner.sampler.logprobs_mode
        # The slots past a row's count hold anything, and are not read back.
        chosen = tokens[:, : shape.width].clamp(0, logits.shape[1] - 1).flatten()
        scores = compute_topk_scores(
            processed if mode.startswith("processed") else logits,
            self.num_logprobs,
            chosen,
            logits_mode=mode.endswith("logits"),
        )
        return Verdict(tokens, counts, Logprobs(*scores[:3]))

    def _apply_options(
        self, logits: torch.Tensor, batch: Batch, queries: QueryManager, shape: RoundShape
    ) -> None:
        """Each kernel leaves alone the rows that did not ask for it."""
        fixed, bias, penalties, bad = (
            self._fixed,
            self._bias,
            self._penalties,
            self._bad_words,
        )
        rows, steps = batch.token_rows[: shape.tokens], self._steps[shape]
        candidates, requests = batch.candidates[: shape.tokens], self._runner.req_states
        apply_logit_bias(
            logits,
            rows,
            self._runner.input_buffers.positions[: shape.tokens],
            fixed["num_allowed_token_ids"],
            bias.allowed_token_ids.gpu,
            fixed["num_logit_bias"],
            bias.logit_bias_token_ids.gpu,
            bias.logit_bias.gpu,
            fixed["min_lens"],
            fixed["num_stop_token_ids"],
            self._ones,  # Read only for structured output.
            bias.stop_token_ids.gpu,
            False,
        )
        apply_penalties(
            logits,
            rows,
            candidates,
            steps,
            fixed["repetition_penalty"],
            fixed["frequency_penalty"],
            fixed["presence_penalty"],
            penalties.prompt_bin_mask,
            penalties.output_bin_counts,
        )
        apply_bad_words(
            logits,
            rows,
            bad.bad_word_token_ids.gpu,
            bad.bad_word_offsets.gpu,
            fixed["num_bad_words"],
            requests.all_token_ids.gpu,
            queries.prompt_len,
            requests.total_len.gpu,
            candidates,
            steps,
            bad.bad_word_offsets.gpu.shape[1] - 1,
        )

    def _draw(
        self, logits: torch.Tensor, batch: Batch, queries: QueryManager, shape: RoundShape
    ) -> tuple[torch.Tensor, torch.Tensor]:
        runner, rows = self._runner, batch.token_rows[: shape.tokens]
        positions = runner.input_buffers.positions[: shape.tokens]
        processed = shape.sampling != Sampling.PLAIN
        if shape.drafts:
            return rejection_sample(
                logits,
                runner.speculator.draft_logits,
                batch.candidates[: shape.tokens],
                runner.input_buffers.query_start_loc[: shape.rows + 1],
                positions,
                batch.rows[: shape.rows],
                rows,
                self._steps[shape],
                queries.temperature,
                queries.seeds,
                runner.num_speculative_steps,
                use_fp64=runner.sampler.use_fp64_gumbel,
                skip_masked_vocab_blocks=processed,
            )
        sampled = gumbel_sample(
            logits,
            rows,
            queries.temperature,
            queries.seeds,
            positions,
            apply_temperature=not processed,
            is_drafting=False,
            use_fp64=runner.sampler.use_fp64_gumbel,
        )
        return sampled.view(-1, 1), self._ones[: shape.rows]
