"""Structured output: masks the tokens that a request's grammar forbids.

A mask depends on the last token, but the next forward pass does not depend on the mask.
So the host works while the device does:

    device   forward n | mask, sample n | forward n+1            | mask, sample n+1
    host                                | read n, advance, fill  |
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm import SamplingParams
from vllm.sampling_params import SamplingType, StructuredOutputsParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import NewRequestData

from vllm_plugin_zero.config import steps_block_host
from vllm_plugin_zero.executor.buffers import Logits
from vllm_plugin_zero.executor.burst import BurstResult
from vllm_plugin_zero.executor.device import Graph
from vllm_plugin_zero.executor.queries import QueryInfo
from vllm_plugin_zero.executor.stage import GuidingStage, RoundShape, RoundState
from vllm_plugin_zero.stages.core.base import Trial, VllmStage
from vllm_plugin_zero.stages.core.parts import EngineParts
from vllm_plugin_zero.stages.grammar.mask_threads import MaskThreads
from vllm_plugin_zero.stages.grammar.matchers import Matcher, Matchers, TrialMatchers

# A request's progress is its length, this many of its last tokens, and its drafts.
RECENT = 32


class _Shared(NamedTuple):
    """A buffer on host and device. Write `host` only once its last `send` has ended."""

    device: torch.Tensor
    host: torch.Tensor

    def send(self) -> None:
        self.device.copy_(self.host, non_blocking=True)

    def first(self, count: int) -> "_Shared":
        return _Shared(self.device[:count], self.host[:count])


class Grammar(VllmStage, GuidingStage):
    name, optional = "grammar", True
    fields = ("structured_outputs",)
    trial = Trial(
        {"structured_outputs": StructuredOutputsParams(regex="made up")},
        next_token=TrialMatchers.next_token,
    )

    @classmethod
    def applies(cls, engine: EngineParts) -> bool:
        return not engine.config.model_config.skip_tokenizer_init

    def set_up(self) -> None:
        device, batch = self.workspace.device, self.workspace.batch
        size, tokens = len(batch.members), len(batch.token_rows)
        drafts = self.engine.most_drafts

        def shared(dtype: torch.dtype, *shape: int) -> _Shared:
            tensor = torch.full(shape, -1, dtype=dtype, device=device.torch_device)
            return _Shared(tensor, device.host_buffer(tensor))

        self._kernels = self.kernels(self.name)
        self._all_masks = shared(torch.int32, tokens, cdiv(self.engine.vocab_size, 32))
        self._all_progress = shared(torch.int32, size, 1 + RECENT + drafts)
        # For each scored token its row of the masks, or -1.
        self._mask_rows = torch.full_like(batch.candidates, -1)
        # The guided requests' rows, and then -1.
        self._rows = torch.full_like(batch.members, -1)
        self._drafts = shared(torch.int64, size, drafts)
        # For each guided request: its row if it has forced drafts, and their number.
        self._forced = shared(torch.int64, 2, size)

        self._matchers = Matchers(self.engine, self._all_masks.host)
        self._threads = MaskThreads(device)
        self._compiled: dict[str, Future[Matcher]] = {}
        self._guided: list[tuple[QueryInfo, Matcher]] = []
        self._report: Graph = self._report_progress
        # No recording holds these two launches. Compile them now, not within a burst.
        self._report_progress()
        if drafts:
            self._publish_forced(0)

    def record(self, record: Callable[[Callable[[], None]], Graph]) -> None:
        self._report = record(self._report_progress)

    def wanted(self, params: SamplingParams) -> bool:
        structure = params.structured_outputs
        return structure is not None and not structure.all_constraints_none()

    def admit(self, request: NewRequestData, reasoning: Any) -> Future[Matcher]:
        """The request may burst once its grammar is compiled."""
        self._compiled[request.req_id] = self._matchers.compile(request, reasoning)
        return self._compiled[request.req_id]

    def free(self, request_id: str) -> None:
        if (future := self._compiled.pop(request_id, None)) is not None:
            future.cancel()

    @contextmanager
    def start_up(self) -> Iterator[None]:
        real = self._matchers
        self._matchers = TrialMatchers(self.engine, self._all_masks.host)
        try:
            yield
        finally:
            self._matchers = real

    def load(self, queries: list[QueryInfo], shape: RoundShape) -> None:
        places = [i for i, query in enumerate(queries) if self.name in query.options]
        if not places and not self._guided:
            return
        self._guided = [
            (queries[i], self._compiled[queries[i].request_id].result()) for i in places
        ]
        self._shape, count, stride = shape, len(places), shape.width
        self._masks = self._all_masks.first(count * stride)
        self._progress = self._all_progress.first(count)
        # Forced text has a GPU wait for the host, which only its own requests gain from.
        least = 1 if steps_block_host() else len(queries) / 2
        self._forcing = shape.drafts > 0 and sum(map(self._may_force, queries)) >= least

        mask_rows = np.full(len(self._mask_rows), -1, np.int32)
        by_request = mask_rows[: shape.tokens].reshape(-1, shape.width)
        by_request[places] = stride * np.arange(count)[:, None] + np.arange(shape.width)
        self._mask_rows.copy_(self.queries.send(mask_rows))
        rows = np.full(len(self._rows), -1, np.int64)
        rows[:count] = [query.row for query, _ in self._guided]
        self._rows.copy_(self.queries.send(rows))

    def before_scoring(self) -> None:
        self._report()
        self._reported: Callable[[], object] = self.workspace.device.mark()
        if self._forcing:  # Drafts are inputs of the forward pass, so it has to wait.
            self._read_progress()
            self._advance(range(len(self._guided)))
            self._force_drafts()

    def before_sampling(self) -> None:
        if not self._forcing:
            self._read_progress()
        self._threads.run(self._fill_masks, len(self._guided), self._shape.width)
        self._masks.send()

    def run(self, state: RoundState) -> None:
        # As in vLLM, raw logprobs are those of the masked logits.
        logits = Logits.of(state.raw_logits)
        self._kernels.mask_logits(logits, self._mask_rows, self._all_masks.device)

    def collect(self, result: BurstResult, output: Any) -> None:
        """Drop the tokens after one that the grammar rejected, which ends the request."""
        for query, update in zip(result.queries, result.updates, strict=True):
            future = self._compiled.get(query.request_id)
            # A request that was preempted since may be compiling its grammar again.
            if future and future.done() and (failed_at := future.result().failed_at):
                surplus = max(update.position - failed_at, 0)
                del update.tokens[max(len(update.tokens) - surplus, 0) :]

    def shutdown(self) -> None:
        self._matchers.shutdown()
        self._threads.shutdown()

    def _report_progress(self) -> None:
        rows, progress = self._rows, self._all_progress
        self._kernels.report_progress[(len(rows),)](rows, self.requests, progress.device)
        progress.host.copy_(progress.device, non_blocking=True)

    def _read_progress(self) -> None:
        self._reported()
        self._reports = self._progress.host.tolist()
        self._next_drafts: list[list[int]] = [
            report[1 + RECENT :][: self._shape.drafts] for report in self._reports
        ]

    def _advance(self, places: range) -> None:
        self._matchers.advance_all(map(self._news, places))

    def _news(self, place: int) -> tuple[Matcher, list[int]]:
        """A request's matcher, and the tokens that the matcher has yet to see."""
        (query, matcher), report = self._guided[place], self._reports[place]
        length, known = report[0], matcher.request.num_tokens
        if length - known > RECENT:  # After many stock steps.
            history = self.requests.token_ids[query.row]
            return matcher, history[known:length].tolist()
        return matcher, report[1 + RECENT - (length - known) : 1 + RECENT]

    def _fill_masks(self, places: range) -> None:
        if not self._forcing:
            self._advance(places)
        guided, drafts, stride = self._guided, self._next_drafts, self._shape.width
        self._matchers.fill_all((guided[i][1], drafts[i], i * stride) for i in places)

    def _may_force(self, query: QueryInfo) -> bool:
        """Other drafts would change the output of a request with a seed, and of a
        sampled one whose verification uses the drafter's probabilities. Neither holds
        for the drafts that rounds make by themselves."""
        if self.name not in query.options:
            return False
        kind = query.params.sampling_type
        if self.engine.own_drafts or kind == SamplingType.GREEDY:
            return True
        return kind == SamplingType.RANDOM and self.engine.draft_logits is None

    def _force_drafts(self) -> None:
        """Let text that the grammar dictates take the place of the first drafts."""
        drafts, (rows, lens) = self._drafts.host.numpy(), self._forced.host.numpy()
        count, rows[:] = self._shape.drafts, -1
        for i, (query, matcher) in enumerate(self._guided):
            own = self._next_drafts[i]
            forced = (
                self._matchers.forced_tokens(matcher) if self._may_force(query) else ()
            )
            if forced and own[: len(forced)] != forced[:count]:
                own[: len(forced)] = forced[:count]
                drafts[i, :count], rows[i], lens[i] = own, query.row, len(forced)
        if rows.max() >= 0:
            self._drafts.send()
            self._forced.send()
            self._publish_forced(count)

    def _publish_forced(self, count: int) -> None:
        (rows, lens), proposed = self._forced.device, self.workspace.context.proposal_lens
        publish = self.kernels("drafter").publish[(len(rows),)]
        publish(rows, self._drafts.device, lens, count, self.requests, proposed)
