"""Replays rounds in bursts on the dedicated stream."""

import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch

from vllm_plugin_zero.executor.buffers import LOG_WIDTH
from vllm_plugin_zero.executor.burst import Burst, BurstResult, Choice, HostSlot, Span
from vllm_plugin_zero.executor.device import Wait
from vllm_plugin_zero.executor.queries import QueryInfo, QueryUpdate
from vllm_plugin_zero.executor.recordings import Recording, Recordings
from vllm_plugin_zero.executor.round import Round
from vllm_plugin_zero.executor.stage import GuidingStage, RoundShape, Stage


@dataclass
class _Run:
    """One burst. It has several shapes if each round chooses its number of drafts."""

    queries: list[QueryInfo]
    asked: Sequence[Stage]
    guide: GuidingStage | None
    shapes: Sequence[RoundShape]
    recordings: Sequence[Recording]
    slot: HostSlot
    current: int = 0  # The shape that the stages have loaded.
    # By the index of their shape.
    rounds: Counter[int] = field(default_factory=Counter)
    seconds: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    outputs: dict[str, torch.Tensor] = field(default_factory=dict)  # On the host.


class ZeroOverheadExecutor:
    def __init__(
        self, round: Round, recordings: Recordings, bursts_in_flight: int, threaded: bool
    ) -> None:
        self.round, self.recordings = round, recordings
        self.device, self.queries = round.workspace.device, round.workspace.queries
        self._members = round.workspace.batch.members
        self._results = round.workspace.results
        pinned = self.device.host_buffer
        self._slots = deque(
            HostSlot(
                pinned(self._members),
                pinned(self._results.data),
                {s.name: pinned(s.output) for s in round.stages if s.output is not None},
            )
            for _ in range(max(bursts_in_flight, 2))
        )
        # A burst that the host guides ends early, rather than take longer than this.
        self.guided_seconds = math.inf
        self.ended_early = False  # Set by each such burst, for the runner to clear.
        self._helper = None
        if threaded:
            self._helper = ThreadPoolExecutor(1, "zero-helper", self.device.bind_thread)

    def launch(
        self,
        request_ids: Sequence[str],
        rounds: int,
        drafts: int = 0,
        choice: Choice | None = None,
    ) -> Burst:
        """Queue up to `rounds` rounds for these requests, and one copy of the results."""
        queries = [self.queries[request_id] for request_id in request_ids]
        options = frozenset[str]().union(*(query.options for query in queries))
        asked = [s for s in self.round.stages if s.name in options or not s.optional]
        guide = self.round.guide if self.round.guide in asked else None
        counts = choice.drafts if choice else [drafts]
        shapes = [self.recordings.find(len(queries), count, options) for count in counts]
        recordings = [self.recordings.by_shape[shape] for shape in shapes]
        slot = self._take_slot(queries)
        run = _Run(queries, asked, guide, shapes, recordings, slot)
        self._results.data[: max(shape.batch_size for shape in shapes)].zero_()
        self._load(run, 0)
        work = partial(self._replay, run, rounds, choice)
        wait = self.device.submit(work, waits=guide is not None)
        failed = any(recording.failed for recording in recordings)
        slot.burst = Burst(partial(self._collect, wait, run), failed)
        return slot.burst

    def unpack_early(self, burst: Burst) -> None:
        """On the helper thread, as soon as the burst has ended."""
        if self._helper is not None:
            self._helper.submit(burst.result)

    def drain(self) -> None:
        """Wait for every burst in flight."""
        for slot in reversed(self._slots):  # The oldest first.
            slot.drain()

    def shutdown(self) -> None:
        if self._helper is not None:
            self._helper.shutdown()
        self.recordings.discard()
        for stage in self.round.stages:
            stage.shutdown()

    def _take_slot(self, queries: list[QueryInfo]) -> HostSlot:
        self._slots.rotate()
        slot = self._slots[0]
        slot.drain()
        staged = slot.members.numpy()
        staged[: len(queries)] = rows = [query.row for query in queries]
        staged[len(queries) :] = -1
        self._members.copy_(slot.members, non_blocking=True)
        self.queries.upload(rows)
        return slot

    def _load(self, run: _Run, index: int) -> None:
        run.current, shape = index, run.shapes[index]
        for stage in self.round.stages:
            if not stage.optional or stage.name in shape.options:
                stage.load(run.queries, shape)

    def _replay(self, run: _Run, rounds: int, choice: Choice | None) -> None:
        if run.guide or choice:
            self._replay_each(run, rounds, choice)
        # The requests may all have stopped in the burst before.
        elif not self.device.known_done(self._members, self.queries.done):
            run.rounds[0] = run.recordings[0].replay(rounds)
        self._copy_out(run)

    def _replay_each(self, run: _Run, rounds: int, choice: Choice | None) -> None:
        """For a burst in which the host acts before each round."""
        done, start, planned = self.queries.done, time.perf_counter(), 0.0
        for ran in range(rounds):
            if self.device.known_done(self._members, done):
                return
            elapsed = time.perf_counter() - start
            if run.guide and ran and elapsed + elapsed / ran > self.guided_seconds:
                self.ended_early = True
                return
            if choice is not None:
                rows = run.slot.members.numpy()[: len(run.queries)]
                matches = self.round.workspace.context.matches.numpy()
                best = choice.best(matches[rows[done.numpy()[rows] == 0]])
                planned += choice.seconds[best]
                if ran and planned > choice.budget:
                    return
                if best != run.current:
                    self._load(run, best)
            recording, began = run.recordings[run.current], time.perf_counter()
            if run.guide:
                run.guide.before_scoring()
                recording.score()
                run.guide.before_sampling()
                recording.finish()
            else:
                recording.replay(1)
            run.rounds[run.current] += 1
            run.seconds[run.current] += time.perf_counter() - began

    def _copy_out(self, run: _Run) -> None:
        """Of a stage's output, only as many tokens as the rounds may have written."""
        count, slot = len(run.queries), run.slot
        tokens = sum(run.shapes[index].width * n for index, n in run.rounds.items())
        slot.results[:count].copy_(self._results.data[:count], non_blocking=True)
        for stage in run.asked:
            if stage.output is not None:
                written = stage.output[:count, :tokens, : stage.columns(run.queries)]
                host = slot.outputs[stage.name].flatten()[: written.numel()]
                run.outputs[stage.name] = host.view(written.shape)
                run.outputs[stage.name].copy_(written, non_blocking=True)

    def _collect(self, wait: Wait, run: _Run) -> BurstResult:
        timing, count = wait(), len(run.queries)
        values, rounds = run.slot.results.numpy()[:count], run.rounds.total()
        updates = QueryUpdate.unpack(values)
        # A GPU runs behind the host's clock, and has one shape for the whole burst.
        seconds = run.seconds if len(run.shapes) > 1 else {0: timing.busy}
        spans = [
            Span(run.shapes[i].drafts, n, seconds[i]) for i, n in run.rounds.items() if n
        ]
        kinds = self.round.kinds.get(run.shapes[run.current].drafts, ())
        result = BurstResult(run.queries, updates, rounds, spans, kinds, timing)
        if self.recordings.may_draft(count):
            log = values[:, self._results.log_column :].reshape(count, -1, LOG_WIDTH)
            result.log = log[:, :rounds].copy()
        for stage in run.asked:
            host = run.outputs.get(stage.name)
            stage.collect(result, None if host is None else host.numpy())
        return result
