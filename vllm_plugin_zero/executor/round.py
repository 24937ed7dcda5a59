"""One whole decode step, with no host read and no host branch on device data."""

from dataclasses import dataclass

import torch

from vllm_plugin_zero.executor.buffers import (
    Batch,
    CommitArgs,
    LogprobArgs,
    Logprobs,
    PrepareArgs,
    PublishArgs,
)
from vllm_plugin_zero.executor.device import Device
from vllm_plugin_zero.executor.models import Drafter, Target
from vllm_plugin_zero.executor.queries import QueryManager
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.state_machine import (
    SpecStepKind,
    ZeroOverheadSpecContext,
    round_kinds,
)


@dataclass(frozen=True)
class Round:
    device: Device
    target: Target
    drafter: Drafter | None
    context: ZeroOverheadSpecContext
    queries: QueryManager
    batch: Batch
    results: torch.Tensor
    log_column: int
    logprobs: torch.Tensor

    def kinds(self, shape: RoundShape) -> list[SpecStepKind]:
        return round_kinds(self.drafter.num_proposals(shape) if self.drafter else 0)

    def plan(self, shape: RoundShape) -> None:
        self.target.plan(shape)
        if self.drafter is not None:
            self.drafter.plan(shape)

    def run(self, shape: RoundShape) -> None:
        context, batch, queries = self.context, self.batch, self.queries
        live_rows = batch.live_rows[: shape.rows]
        for kind in self.kinds(shape):
            context.advance(kind)
            if kind == SpecStepKind.SCORE_DECODE:
                self._prepare(shape)
                logits = self.target.score(batch, shape)
                tokens, lens, logprobs = self.target.verify(logits, batch, queries, shape)
                context.accepted_token_ids, context.accepted_lens = tokens, lens
                context.accepted_seq_ids = live_rows
                if logprobs is not None:
                    self._keep_logprobs(logprobs, shape)
                self._commit(shape)
            else:
                assert self.drafter is not None
                self.drafter.propose(context, batch, queries, shape)
        if self.drafter is not None:
            self.publish(live_rows, context.num_proposals)

    def publish(self, rows: torch.Tensor, count: int) -> None:
        """Hand the drafter's latest `count` proposals for `rows` to the next round."""
        assert self.drafter is not None
        drafts, lens = self.drafter.proposals(rows)
        args = PublishArgs(
            live_rows=rows,
            drafts=drafts,
            lens=lens,
            draft_tokens=self.context.proposed_token_ids,
            proposal_lens=self.context.proposal_lens,
            proposed=count,
            num_drafts=self.context.num_speculative_tokens,
        )
        self.device.publish(len(rows), args)

    def _prepare(self, shape: RoundShape) -> None:
        requests, batch = self.target.requests, self.batch
        args = PrepareArgs(
            members=batch.members,
            done=self.queries.done,
            num_computed=requests.num_computed,
            last_sampled=requests.last_sampled,
            draft_tokens=self.context.proposed_token_ids,
            draft_stride=self.context.num_speculative_tokens,
            rows=batch.rows,
            live_rows=batch.live_rows,
            token_rows=batch.token_rows,
            candidates=batch.candidates,
            **self.target.inputs._asdict(),
            width=shape.width,
        )
        self.device.prepare(shape.rows, args)

    def _keep_logprobs(self, logprobs: Logprobs, shape: RoundShape) -> None:
        args = LogprobArgs(
            self.context.accepted_seq_ids,
            self.context.accepted_lens,
            *logprobs,
            results=self.results,
            result_stride=self.results.stride(0),
            kept_words=self.logprobs,
            kept_floats=self.logprobs.view(torch.float32),
            kept_stride=self.logprobs.stride(0),
            columns=logprobs.values.shape[1],
            width=shape.width,
        )
        self.device.keep_logprobs(shape.rows, args)

    def _commit(self, shape: RoundShape) -> None:
        requests, context = self.target.requests, self.context
        args = CommitArgs(
            live_rows=context.accepted_seq_ids,
            accepted=context.accepted_token_ids,
            accepted_stride=context.accepted_token_ids.stride(0),
            accepted_lens=context.accepted_lens,
            num_rejected=self.batch.num_rejected,
            candidates=self.batch.candidates,
            proposal_lens=context.proposal_lens,
            stops=self.queries.stops,
            prompt_len=self.queries.prompt_len,
            min_length=self.queries.min_length,
            length_limit=self.queries.length_limit,
            done=self.queries.done,
            num_computed=requests.num_computed,
            total_len=requests.total_len,
            last_sampled=requests.last_sampled,
            token_ids=requests.token_ids,
            token_stride=requests.token_ids.stride(0),
            token_counts=requests.token_counts,
            vocab_size=requests.token_counts.stride(0),
            results=self.results,
            result_stride=self.results.stride(0),
            log_column=self.log_column,
            width=shape.width,
        )
        self.device.commit(shape.rows, args)
