"""Records rounds, and replays them in bursts on the dedicated stream."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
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
from vllm_plugin_zero.executor.device import Device, Replay, Timing, Wait
from vllm_plugin_zero.executor.models import Drafter, Target
from vllm_plugin_zero.executor.queries import QueryInfo, QueryManager
from vllm_plugin_zero.executor.round import Round
from vllm_plugin_zero.executor.shapes import (
    RoundShape,
    Sampling,
    draft_counts,
    max_burst_rows,
)
from vllm_plugin_zero.executor.state_machine import ZeroOverheadSpecContext
from vllm_plugin_zero.executor.stats import Stats

# Recording on demand holds up every stream in the batch, so the shapes that traffic
# meets first are recorded at start-up, for as long as that stays unnoticed.
_AHEAD_ROWS, _AHEAD_SECONDS = 32, 2.0


class ZeroOverheadExecutor:
    def __init__(
        self,
        config: ZeroConfig,
        device: Device,
        target: Target,
        drafter: Drafter | None = None,
        bursts_in_flight: int = 2,
    ) -> None:
        self.config = config
        self.device = device
        self.stats = Stats()
        self.total_time = Timing(0.0, 0.0)
        self.context = ZeroOverheadSpecContext(target.requests.draft_tokens)
        self.queries = QueryManager(config.max_num_seqs, target.vocab_size, device)

        drafts, rounds = self.context.num_speculative_tokens, config.switches.max_rounds
        rows = max_burst_rows(config.max_num_seqs, config.max_num_batched_tokens, drafts)
        self._buckets = device.buckets(rows)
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
        self._replays: dict[RoundShape, Replay] = {}
        pinned = device.host_buffer
        self._slots = deque(
            HostSlot(pinned(batch.members), pinned(results), pinned(logprobs))
            for _ in range(max(bursts_in_flight, 2))
        )
        self._records = not config.enforce_eager
        self._follows_burst = False
        self._helper = None
        if not config.switches.no_thread:
            self._helper = ThreadPoolExecutor(1, "zero-helper", device.bind_thread)

    def warm_up(self) -> None:
        """Compile the round's kernels and record it, on rows that are all padding."""
        lazy = self.device.records_on_demand
        # Largest first, so that smaller rounds reuse its scratch memory.
        shapes = [
            RoundShape(rows, drafts, sampling)
            for rows in (self._buckets[:1] if lazy else self._buckets[::-1])
            for drafts in draft_counts(self.context.num_speculative_tokens)
            for sampling in reversed(Sampling)
        ]
        self.context.follow_prefill()
        with self.device.recording():
            for shape in shapes:
                self._plan(shape)
                self.round.run(shape)
                self._record(shape)
            if lazy and self._records:
                self._record_ahead()
        self.context.reset()

    def launch(self, request_ids: Sequence[str], rounds: int, drafts: int = 0) -> Burst:
        """Queue `rounds` rounds for these requests, and one copy of the results."""
        infos = [self.queries[request_id] for request_id in request_ids]
        shape = RoundShape(
            rows=self._buckets[bisect_left(self._buckets, len(infos))],
            drafts=drafts,
            sampling=max(info.query.sampling(drafts) for info in infos),
        )
        if shape not in self._replays:
            self._plan(shape)
            self._record(shape)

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
            self._replays[shape](rounds)
            slot.results[: shape.rows].copy_(results, non_blocking=True)
            if shape.sampling == Sampling.FULL:
                kept = self.round.logprobs[: len(infos)]
                slot.logprobs[: len(infos)].copy_(kept, non_blocking=True)

        wait = self.device.submit(work, self._follows_burst)
        self._follows_burst = True
        slot.burst = Burst(partial(self._collect, wait, slot, infos, shape, rounds))
        if self._helper is not None:
            self._helper.submit(slot.burst.result)
        return slot.burst

    def note_stock_step(self, prefill: bool) -> None:
        self._follows_burst = False
        if prefill:
            self.context.follow_prefill()

    def drain(self) -> None:
        """Wait for every burst in flight."""
        for slot in self._slots:
            slot.drain()

    def discard_recordings(self) -> None:
        """For when memory that they point at has moved."""
        self.drain()
        self._replays.clear()
        self._records &= self.device.records_on_demand

    def shutdown(self) -> None:
        if self._helper is not None:
            self._helper.shutdown()
        self._replays.clear()

    def _record_ahead(self) -> None:
        deadline = time.monotonic() + _AHEAD_SECONDS
        for sampling, drafts, rows in product(
            (Sampling.PLAIN, Sampling.FILTERED),
            draft_counts(self.context.num_speculative_tokens),
            [rows for rows in self._buckets[1:] if rows <= _AHEAD_ROWS],
        ):
            if time.monotonic() > deadline:
                return
            self._plan(shape := RoundShape(rows, drafts, sampling))
            self._record(shape)

    def _plan(self, shape: RoundShape) -> None:
        self.round.target.plan(shape)
        if self.round.drafter is not None:
            self.round.drafter.plan(shape)

    def _record(self, shape: RoundShape) -> None:
        run = partial(self.round.run, shape)
        if not self._records:

            def replay(rounds: int) -> None:
                for _ in range(rounds):
                    run()
        else:
            recorded, kinds = self.device.record(run), self.round.kinds(shape)

            def replay(rounds: int) -> None:
                recorded(rounds)
                for kind in kinds:  # A replay runs no Python, so catch up.
                    self.context.advance(kind)

        self._replays[shape] = replay

    def _collect(
        self,
        wait: Wait,
        slot: HostSlot,
        infos: list[QueryInfo],
        shape: RoundShape,
        rounds: int,
    ) -> BurstResult:
        timing = wait()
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
        return BurstResult(updates, timing, log, logprobs)
