"""Replays rounds in bursts on the dedicated stream."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import add

import numpy as np

from vllm_plugin_zero.config import ZeroConfig
from vllm_plugin_zero.executor.buffers import (
    ACCEPTED,
    HEADER,
    LOG_WIDTH,
    PROPOSED,
    Batch,
)
from vllm_plugin_zero.executor.burst import Burst, BurstResult, HostSlot, unpack_logprobs
from vllm_plugin_zero.executor.device import Device, Timing, Wait
from vllm_plugin_zero.executor.models import Drafter, Target
from vllm_plugin_zero.executor.queries import QueryInfo, QueryManager
from vllm_plugin_zero.executor.recordings import Ranks, Recordings
from vllm_plugin_zero.executor.round import Round
from vllm_plugin_zero.executor.shapes import RoundShape, Sampling
from vllm_plugin_zero.executor.state_machine import ZeroOverheadSpecContext
from vllm_plugin_zero.executor.stats import Stats


class ZeroOverheadExecutor:
    def __init__(
        self,
        config: ZeroConfig,
        device: Device,
        target: Target,
        drafter: Drafter | None = None,
        bursts_in_flight: int = 2,
        batch_sizes: Sequence[int] = (1,),
    ) -> None:
        self.config = config
        self.device = device
        self.stats = Stats()
        self.total_time = Timing(0.0, 0.0)
        self.context = ZeroOverheadSpecContext(target.requests.draft_tokens)
        self.queries = QueryManager(config.max_num_seqs, target.vocab_size, device)

        drafts, rounds = self.context.num_speculative_tokens, config.switches.max_rounds
        rows = batch_sizes[-1]
        batch = Batch.allocate(rows, drafts + 1, device.torch_device)
        log_column = HEADER + rounds * (drafts + 1)
        results = batch.num_rejected.new_zeros(rows, log_column + rounds * LOG_WIDTH)
        entry = 2 * (target.num_logprobs + 1) + 1
        logprobs = results.new_zeros(rows, rounds * (drafts + 1), entry)
        self.round = Round(
            device,
            target,
            drafter,
            self.context,
            self.queries,
            batch,
            results,
            log_column,
            logprobs,
        )
        self.recordings = Recordings(self.round, batch_sizes, not config.enforce_eager)
        pinned = device.host_buffer
        self._slots = deque(
            HostSlot(pinned(batch.members), pinned(results), pinned(logprobs))
            for _ in range(max(bursts_in_flight, 2))
        )
        self._bursts_in_a_row = 0
        self._helper = None
        if not config.switches.no_thread:
            self._helper = ThreadPoolExecutor(1, "zero-helper", device.bind_thread)

    def warm_up(self, ranks: Ranks) -> None:
        self.context.follow_prefill()
        self.recordings.warm_up(ranks)

    def reset(self) -> None:
        """Forget the steps of start-up."""
        self.drain()
        self.context.reset()
        self.stats, self.total_time = Stats(), Timing(0.0, 0.0)

    def launch(self, request_ids: Sequence[str], rounds: int, drafts: int = 0) -> Burst:
        """Queue up to `rounds` rounds for these requests, and one copy of the results."""
        infos = [self.queries[request_id] for request_id in request_ids]
        sampling = max(info.query.sampling(drafts) for info in infos)
        shape = self.recordings.find(len(infos), drafts, sampling)

        previous = self._slots[0]
        self._slots.rotate()
        slot = self._slots[0]
        slot.drain()
        members, results = self.round.batch.members, self.round.results[: shape.rows]
        staged = slot.members.numpy()
        staged[: len(infos)] = [info.query.row for info in infos]
        staged[len(infos) :] = -1
        members.copy_(slot.members, non_blocking=True)
        results.zero_()
        self.queries.upload()
        self.round.target.load_batch(members[: len(infos)], shape)
        if self.round.drafter is not None:
            self.round.drafter.load_batch()

        def work() -> None:
            # Its requests may all have stopped in the burst before.
            skip = self.device.known_done(members[: shape.rows], self.queries.done)
            slot.rounds = 0 if skip else self.recordings.replays[shape](rounds)
            slot.results[: shape.rows].copy_(results, non_blocking=True)
            if shape.sampling == Sampling.FULL:
                kept = self.round.logprobs[: len(infos)]
                slot.logprobs[: len(infos)].copy_(kept, non_blocking=True)

        # The engine could begin on this burst once it had queued the last one, and
        # had read the one that held this slot.
        slot.launched, host_seconds = time.perf_counter(), None
        if self._bursts_in_a_row >= len(self._slots):
            host_seconds = slot.launched - max(previous.launched, slot.finished)
        wait = self.device.submit(work, follows=self._bursts_in_a_row > 0)
        self._bursts_in_a_row += 1
        slot.burst = Burst(partial(self._collect, wait, slot, infos, shape, host_seconds))
        if self._helper is not None:
            self._helper.submit(slot.burst.result)
        return slot.burst

    def note_stock_step(self, prefill: bool) -> None:
        self._bursts_in_a_row = 0
        if prefill:
            self.context.follow_prefill()

    def drain(self) -> None:
        """Wait for every burst in flight."""
        for slot in self._slots:
            slot.drain()

    def shutdown(self) -> None:
        if self._helper is not None:
            self._helper.shutdown()
        self.recordings.discard()

    def _collect(
        self,
        wait: Wait,
        slot: HostSlot,
        infos: list[QueryInfo],
        shape: RoundShape,
        host_seconds: float | None,
    ) -> BurstResult:
        timing = wait()
        slot.finished, rounds = time.perf_counter(), slot.rounds
        results = slot.results.numpy()[: len(infos)]
        updates = self.queries.update(infos, results, timing.busy)
        log = None
        if self.round.drafter is not None:
            log = results[:, self.round.log_column :].reshape(len(infos), -1, LOG_WIDTH)
            log = log[:, :rounds].copy()
        logprobs = None
        if wanted := [n for info in infos if (n := info.query.num_logprobs) is not None]:
            logprobs = unpack_logprobs(slot.logprobs.numpy(), updates, max(wanted))

        stats = self.stats
        with stats.lock:
            self.total_time = Timing(*map(add, self.total_time, timing))
            stats.bursts += 1
            stats.rounds += rounds
            stats.burst_tokens += sum(len(update.tokens) for update in updates)
            for kind in self.round.kinds(shape):
                stats.step_kinds[kind.name] += rounds
            if log is not None and shape.drafts:
                # Filler that happens to be right is no accepted proposal.
                proposed = log[..., PROPOSED]
                stats.proposed += int(proposed.sum())
                stats.accepted += int(np.minimum(log[..., ACCEPTED], proposed).sum())
        return BurstResult(updates, rounds, timing, host_seconds, log, logprobs)
