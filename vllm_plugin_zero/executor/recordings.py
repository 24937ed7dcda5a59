"""The recorded rounds, one for each shape that a batch can be padded to."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, product
from typing import Any, NamedTuple, Protocol

from vllm_plugin_zero.executor.device import Graph, Replay
from vllm_plugin_zero.executor.round import Round
from vllm_plugin_zero.executor.stage import RoundShape
from vllm_plugin_zero.log import logger

# Recording on demand delays every request in the batch, so start-up spends up to a
# second on recording the small batches that traffic meets first.
_AHEAD_BATCH_SIZE, _AHEAD_SECONDS = 32, 1.0
# Each mix of options is another shape, so the least recently used ones are dropped.
_MOST_ON_DEMAND = 256

# The sets of options to record, in groups that share a first half. A batch takes the
# first set that covers it, and the last has all options. The first two are commonest.
Supersets = Sequence[Sequence[frozenset[str]]]


class Ranks(Protocol):
    """The workers whose rounds meet in collectives, and so must act alike."""

    def attempt(self, action: Callable[..., object], *args: Any) -> None:
        """Run `action`, and raise on every rank if it raised on any."""

    def on_any(self, condition: bool) -> bool: ...


class Recording(NamedTuple):
    score: Graph
    finish: Graph
    replay: Replay  # Of both halves.
    failed: bool = False  # A burst that is already booked then runs unrecorded.


def start_up_shapes(
    sizes: dict[int, list[int]], supersets: Supersets
) -> Iterator[list[RoundShape]]:
    """In groups that share a first half. Large ones first, to share their memory."""
    for drafts, batch_sizes in sizes.items():
        for size in reversed(batch_sizes):
            for group in supersets:
                yield [RoundShape(size, drafts, options) for options in reversed(group)]


class Recordings:
    def __init__(
        self, round: Round, supersets: Supersets, enabled: bool, ranks: Ranks
    ) -> None:
        """Unless `enabled`, a replay launches the round's kernels one by one."""
        self._round, self._device, self._enabled = round, round.workspace.device, enabled
        self._supersets, self._ranks = supersets, ranks
        self._scored: Any = None  # The `RoundState` between the two halves.
        self._sizes: dict[int, list[int]] = {}  # By the number of drafts.
        self.by_shape: dict[RoundShape, Recording] = {}

    def largest(self, drafts: int) -> int:
        """The most requests in one burst."""
        return self._sizes[drafts][-1]

    def may_draft(self, batch_size: int) -> bool:
        return any(
            drafts and batch_size <= self.largest(drafts) for drafts in self._sizes
        )

    def find(self, batch_size: int, drafts: int, options: frozenset[str]) -> RoundShape:
        """The smallest shape that serves the batch, recorded now if it is new."""
        sizes = self._sizes[drafts]
        shape = RoundShape(sizes[bisect_left(sizes, batch_size)], drafts, options)
        if self._enabled and not self._device.records_on_demand:
            choices = chain.from_iterable(self._supersets)
            return shape._replace(options=next(s for s in choices if options <= s))
        if shape not in self.by_shape:
            self._record_on_demand(shape)
        self.by_shape[shape] = self.by_shape.pop(shape)
        if len(self.by_shape) > _MOST_ON_DEMAND:
            del self.by_shape[next(iter(self.by_shape))]
        return shape

    def add(self, sizes: dict[int, list[int]]) -> None:
        """Record the start-up shapes and replay each once, on a batch of padding."""
        on_demand, attempt = self._device.records_on_demand, self._ranks.attempt
        guide = None if self._sizes else self._round.guide
        self._sizes |= sizes
        self._round.workspace.batch.members.fill_(-1)
        first = {drafts: own[:1] for drafts, own in sizes.items()} if on_demand else sizes
        groups = [*start_up_shapes(first, self._supersets)]
        with self._device.recording():
            for shapes in groups:
                attempt(self._round.plan, shapes[0])
                if self._enabled and not on_demand:  # A capture cannot compile kernels.
                    attempt(self.record, shapes, _run_now)
                attempt(self.record, shapes)
            if self._enabled and guide is not None:
                attempt(guide.record, self._device.record)
        for shape in chain(*groups):
            attempt(self._replay_once, shape)
        if on_demand and self._enabled:
            self._record_ahead(sizes)

    def record(self, shapes: Sequence[RoundShape], recorder: Any = None) -> None:
        """The shapes differ only in their options, and share one first half."""
        recorder = recorder or (self._device.record if self._enabled else _unrecorded)
        workspace = self._round.workspace
        members = workspace.batch.members[: shapes[0].batch_size]
        score = recorder(partial(self._score, shapes[0]))
        for shape in shapes:
            is_last = recorder is _unrecorded or shape == shapes[-1]
            finish = recorder(partial(self._finish, shape, is_last))
            replay = self._device.loop((score, finish), members, workspace.queries.done)
            self.by_shape[shape] = Recording(score, finish, replay)

    def discard(self) -> None:
        self.by_shape.clear()
        self._enabled &= self._device.records_on_demand

    def _score(self, shape: RoundShape) -> None:
        self._scored = self._round.score(shape)

    def _finish(self, shape: RoundShape, is_last: bool) -> None:
        self._round.finish(self._scored.branch(shape))
        if is_last:  # Until then, no second half may reuse the first half's memory.
            self._scored = None

    def _record_on_demand(self, shape: RoundShape) -> None:
        self._round.plan(shape)
        try:
            self.record([shape])
        except Exception:
            logger.warning("Recording a round of %s failed.", shape, exc_info=True)
            self.record([shape], _unrecorded)
            self.by_shape[shape] = self.by_shape[shape]._replace(failed=True)

    def _record_ahead(self, sizes: dict[int, list[int]]) -> None:
        deadline = time.monotonic() + _AHEAD_SECONDS
        small = sorted((s, d) for d in sizes for s in sizes[d] if s <= _AHEAD_BATCH_SIZE)
        for options, (size, drafts) in product(self._supersets[0][:2], small):
            if self._ranks.on_any(time.monotonic() > deadline):
                return
            if (shape := RoundShape(size, drafts, options)) not in self.by_shape:
                self._ranks.attempt(self._round.plan, shape)
                self._ranks.attempt(self.record, [shape])
                self._ranks.attempt(self._replay_once, shape)

    def _replay_once(self, shape: RoundShape) -> None:
        work = partial(self.by_shape[shape].replay, 1)
        self._device.submit(work, waits=False)()


def _unrecorded(half: Graph) -> Graph:
    return half


def _run_now(half: Graph) -> Graph:
    half()
    return half
