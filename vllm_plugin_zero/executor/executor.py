"""Replays rounds in bursts on the dedicated stream."""

import math
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from vllm_plugin_zero.executor.buffers import LOG_WIDTH
from vllm_plugin_zero.executor.burst import Burst, BurstResult, HostSlot
from vllm_plugin_zero.executor.device import Wait
from vllm_plugin_zero.executor.queries import QueryInfo
from vllm_plugin_zero.executor.recordings import Recording, Recordings
from vllm_plugin_zero.executor.round import Round
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import GuidingStage, Stage
from vllm_plugin_zero.executor.timeline import Timeline


class ZeroOverheadExecutor:
    def __init__(
        self, round: Round, recordings: Recordings, bursts_in_flight: int, threaded: bool
    ) -> None:
        self.round, self.recordings = round, recordings
        self.device, self.queries = round.workspace.device, round.workspace.queries
        self._members = round.workspace.batch.members
        self._results = round.workspace.results
        self._timeline = Timeline()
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

    def launch(self, request_ids: Sequence[str], rounds: int, drafts: int = 0) -> Burst:
        """Queue up to `rounds` rounds for these requests, and one copy of the results."""
        infos = [self.queries[request_id] for request_id in request_ids]
        options = frozenset[str]().union(*(info.query.options for info in infos))
        asked = [s for s in self.round.stages if s.name in options or not s.optional]
        guides = [stage for stage in asked if isinstance(stage, GuidingStage)]
        shape = self.recordings.find(len(infos), drafts, options)
        recording = self.recordings.by_shape[shape]
        slot, members = self._load(infos, shape), self._members[: shape.batch_size]

        def work() -> None:
            slot.rounds = self._replay(recording, members, rounds, guides)
            count = len(infos)
            slot.results[:count].copy_(self._results.data[:count], non_blocking=True)
            for stage in asked:
                if stage.output is not None:
                    host = slot.outputs[stage.name]
                    host[:count].copy_(stage.output[:count], non_blocking=True)

        launched = time.perf_counter()
        wait = self.device.submit(work, waits=bool(guides))
        slot.burst = Burst(
            shape, partial(self._collect, wait, slot, infos, asked, recording, launched)
        )
        if self._helper is not None:
            self._helper.submit(slot.burst.result)
        return slot.burst

    def drain(self) -> None:
        """Wait for every burst in flight."""
        for slot in reversed(self._slots):  # The oldest first.
            slot.drain()

    def reset(self) -> None:
        """Forget the steps of start-up."""
        self.drain()
        self._timeline = Timeline()

    def shutdown(self) -> None:
        if self._helper is not None:
            self._helper.shutdown()
        self.recordings.discard()
        for stage in self.round.stages:
            stage.shutdown()

    def _load(self, infos: Sequence[QueryInfo], shape: RoundShape) -> HostSlot:
        self._slots.rotate()
        slot, queries = self._slots[0], [info.query for info in infos]
        slot.drain()
        staged = slot.members.numpy()
        staged[: len(queries)] = [query.row for query in queries]
        staged[len(queries) :] = -1
        self._members.copy_(slot.members, non_blocking=True)
        self._results.data[: shape.batch_size].zero_()
        self.queries.upload()
        for stage in self.round.stages:
            if not stage.optional or stage.name in shape.options:
                stage.load(queries, shape)
        return slot

    def _replay(
        self,
        recording: Recording,
        members: torch.Tensor,
        rounds: int,
        guides: Sequence[GuidingStage],
    ) -> int:
        """Returns the number of rounds that ran."""
        done = self.queries.done
        if not guides:
            # The requests may all have stopped in the burst before.
            return (
                0 if self.device.known_done(members, done) else recording.replay(rounds)
            )
        start = time.perf_counter()
        for ran in range(rounds):
            elapsed = time.perf_counter() - start
            late = ran > 0 and elapsed + elapsed / ran > self.guided_seconds
            self.ended_early |= late
            if late or self.device.known_done(members, done):
                return ran
            for guide in guides:
                guide.before_scoring()
            recording.score()
            for guide in guides:
                guide.before_sampling()
            recording.finish()
        return rounds

    def _collect(
        self,
        wait: Wait,
        slot: HostSlot,
        infos: list[QueryInfo],
        asked: Sequence[Stage],
        recording: Recording,
        launched: float,
    ) -> BurstResult:
        timing, count = self._timeline.place(launched, wait()), len(infos)
        values = slot.results.numpy()[:count]
        updates = self.queries.update(infos, values, timing.busy)
        result = BurstResult(updates, slot.rounds, recording.kinds(), timing)
        if self.round.workspace.requests.num_drafts:
            log = values[:, self._results.log_column :].reshape(count, -1, LOG_WIDTH)
            result.log = log[:, : slot.rounds].copy()
        for stage in asked:
            host = slot.outputs.get(stage.name)
            output = None if host is None else host.numpy()[:count]
            stage.collect(result, [info.query for info in infos], output)
        return result
