"""The recorded rounds, one for each shape that a batch can be padded to."""

import time
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Protocol

from vllm_plugin_zero.executor.device import Replay
from vllm_plugin_zero.executor.round import Round
from vllm_plugin_zero.executor.shapes import RoundShape, Sampling, draft_counts, sparse

# Recording on demand holds up every stream in the batch, so the shapes that traffic
# meets first are recorded at start-up, for as long as that stays unnoticed.
_AHEAD_ROWS, _AHEAD_SECONDS = 32, 1.0


class Ranks(Protocol):
    """The workers whose rounds meet in collectives, and so must act alike."""

    def attempt(self, action: Callable[[], object]) -> None:
        """Run `action`, and raise on every rank if it raised on one."""

    def any(self, condition: bool) -> bool: ...


def sizes_by_drafts(
    batch_sizes: Sequence[int], num_drafts: int, on_demand: bool
) -> dict[int, Sequence[int]]:
    """Where each recording costs start-up time, shorter speculation gets fewer sizes."""
    return {
        drafts: batch_sizes if on_demand or drafts == num_drafts else sparse(batch_sizes)
        for drafts in draft_counts(num_drafts)
    }


class Recordings:
    def __init__(self, round: Round, batch_sizes: Sequence[int], enabled: bool) -> None:
        """Unless `enabled`, a replay launches the round's kernels one by one."""
        self._round, self._device, self._enabled = round, round.device, enabled
        self._sizes = sizes_by_drafts(
            batch_sizes,
            round.context.num_speculative_tokens,
            self._device.records_on_demand,
        )
        self.replays: dict[RoundShape, Replay] = {}

    def find(self, batch_size: int, drafts: int, sampling: Sampling) -> RoundShape:
        """The smallest shape that holds the batch, recorded now if it is new."""
        sizes = self._sizes[drafts]
        shape = RoundShape(sizes[bisect_left(sizes, batch_size)], drafts, sampling)
        if shape not in self.replays:
            self._round.plan(shape)
            self.record(shape)
        return shape

    def warm_up(self, ranks: Ranks) -> None:
        """Record the start-up shapes and replay each once, on a batch of padding."""
        on_demand = self._device.records_on_demand
        # Largest first, so that smaller rounds reuse its scratch memory.
        shapes = [
            RoundShape(rows, drafts, sampling)
            for drafts, sizes in self._sizes.items()
            for rows in (sizes[:1] if on_demand else sizes[::-1])
            for sampling in reversed(Sampling)
        ]
        with self._device.recording():
            for shape in shapes:
                ranks.attempt(partial(self._round.plan, shape))
                if self._enabled and not on_demand:  # A capture cannot compile kernels.
                    ranks.attempt(partial(self._round.run, shape))
                ranks.attempt(partial(self.record, shape))
        for shape in shapes:
            ranks.attempt(partial(self._replay_once, shape))
        if on_demand and self._enabled:
            self._record_ahead(ranks)

    def record(self, shape: RoundShape) -> None:
        if not self._enabled:
            self.replays[shape] = partial(self._run_unrecorded, shape)
            return
        recorded = self._device.record(partial(self._round.run, shape))
        context, kinds = self._round.context, self._round.kinds(shape)

        def replay(rounds: int) -> int:
            for kind in kinds:  # A replay runs no Python, so catch up.
                context.advance(kind)
            return recorded(rounds)

        self.replays[shape] = replay

    def discard(self) -> None:
        self.replays.clear()
        self._enabled &= self._device.records_on_demand

    def _record_ahead(self, ranks: Ranks) -> None:
        deadline = time.monotonic() + _AHEAD_SECONDS
        for sampling, drafts in product((Sampling.PLAIN, Sampling.FILTERED), self._sizes):
            for rows in (size for size in self._sizes[drafts][1:] if size <= _AHEAD_ROWS):
                if ranks.any(time.monotonic() > deadline):
                    return
                shape = RoundShape(rows, drafts, sampling)
                ranks.attempt(partial(self.find, *shape))
                ranks.attempt(partial(self._replay_once, shape))

    def _replay_once(self, shape: RoundShape) -> None:
        self._device.submit(partial(self.replays[shape], 1), follows=False)()

    def _run_unrecorded(self, shape: RoundShape, rounds: int) -> int:
        members, done = self._round.batch.members[: shape.rows], self._round.queries.done
        for ran in range(1, rounds + 1):
            self._round.run(shape)
            if self._device.known_done(members, done):
                return ran
        return rounds
