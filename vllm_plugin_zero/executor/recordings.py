"""The recorded rounds, one for each shape that a batch can be padded to."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, product
from typing import NamedTuple, Protocol, TypeVar

from vllm_plugin_zero.executor.device import Graph, Replay
from vllm_plugin_zero.executor.round import Round
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.executor.stage import GuidingStage, RoundState
from vllm_plugin_zero.executor.state_machine import SpecStepKind
from vllm_plugin_zero.log import logger

T = TypeVar("T")

# Recording on demand delays every request in the batch, so start-up spends up to a
# second on recording the small batches that traffic meets first.
_AHEAD_BATCH_SIZE, _AHEAD_SECONDS = 32, 1.0
# Each mix of options is another shape, so the least recently used ones are dropped.
_MOST_ON_DEMAND = 256

# The sets of options to record, in groups that share a first half. A batch takes the
# first set that covers it, and the last has all options.
Supersets = Sequence[Sequence[frozenset[str]]]


class Ranks(Protocol):
    """The workers whose rounds meet in collectives, and so must act alike."""

    def attempt(self, action: Callable[[], object]) -> None:
        """Run `action`, and raise on every rank if it raised on any."""

    def any(self, condition: bool) -> bool: ...

    def gather(self, value: T) -> list[T]:
        """Each rank's value."""


class Recording(NamedTuple):
    score: Graph
    finish: Graph
    replay: Replay  # Of both halves.
    kinds: Callable[[], Sequence[SpecStepKind]]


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
        self,
        round: Round,
        supersets: Supersets,
        common_options: Sequence[frozenset[str]],
        enabled: bool,
    ) -> None:
        """Unless `enabled`, a replay launches the round's kernels one by one."""
        self._round, self._device, self._enabled = round, round.workspace.device, enabled
        self._supersets, self._common_options = supersets, common_options
        self._sizes: dict[int, list[int]] = {}  # By the number of drafts.
        self.by_shape: dict[RoundShape, Recording] = {}
        # Shapes that failed to record. A burst that is already booked runs unrecorded.
        self.failed: set[RoundShape] = set()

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
            del self.by_shape[oldest := next(iter(self.by_shape))]
            self.failed.discard(oldest)
        return shape

    def add(self, sizes: dict[int, list[int]], ranks: Ranks) -> None:
        """Record the start-up shapes and replay each once, on a batch of padding."""
        on_demand, is_first = self._device.records_on_demand, not self._sizes
        self._sizes |= sizes
        self._round.workspace.batch.members.fill_(-1)
        first = {drafts: own[:1] for drafts, own in sizes.items()} if on_demand else sizes
        groups = [*start_up_shapes(first, self._supersets)]
        with self._device.recording():
            for shapes in groups:
                ranks.attempt(partial(self._round.plan, shapes[0]))
                if self._enabled and not on_demand:  # A capture cannot compile kernels.
                    ranks.attempt(partial(self._run_each, shapes))
                ranks.attempt(partial(self.record, shapes))
            for stage in self._round.stages if is_first else ():
                if self._enabled and isinstance(stage, GuidingStage):
                    ranks.attempt(partial(stage.record, self._device.record))
        for shape in chain(*groups):
            ranks.attempt(partial(self._replay_once, shape))
        if on_demand and self._enabled:
            self._record_ahead(sizes, ranks)

    def record(self, shapes: Sequence[RoundShape]) -> None:
        """The shapes differ only in their options, and share one first half."""
        if not self._enabled:
            self.by_shape |= {shape: self._unrecorded(shape) for shape in shapes}
            return
        # This keeps the first half's outputs from being reused by a second half.
        scored: list[RoundState] = []
        score = self._device.record(lambda: scored.append(self._round.score(shapes[0])))
        for shape in shapes:
            state = scored[0].branch(shape)
            finish = self._device.record(partial(self._round.finish, state))
            replay = self._loop(shape, score, finish)
            self.by_shape[shape] = Recording(
                score, finish, replay, partial(tuple, state.kinds)
            )

    def discard(self) -> None:
        self.by_shape.clear()
        self.failed.clear()
        self._enabled &= self._device.records_on_demand

    def _record_on_demand(self, shape: RoundShape) -> None:
        self._round.plan(shape)
        try:
            self.record([shape])
        except Exception:
            logger.warning("Recording a round of %s failed.", shape, exc_info=True)
            self.by_shape[shape] = self._unrecorded(shape)
            self.failed.add(shape)

    def _unrecorded(self, shape: RoundShape) -> Recording:
        states: list[RoundState] = []
        kinds: list[SpecStepKind] = []

        def score() -> None:
            states.append(self._round.score(shape))

        def finish() -> None:
            self._round.finish(state := states.pop())
            kinds[:] = state.kinds

        return Recording(score, finish, self._loop(shape, score, finish), kinds.copy)

    def _loop(self, shape: RoundShape, *graphs: Graph) -> Replay:
        workspace = self._round.workspace
        members = workspace.batch.members[: shape.batch_size]
        return self._device.loop(graphs, members, workspace.queries.done)

    def _run_each(self, shapes: Sequence[RoundShape]) -> None:
        scored = self._round.score(shapes[0])
        for shape in shapes:
            self._round.finish(scored.branch(shape))

    def _record_ahead(self, sizes: dict[int, list[int]], ranks: Ranks) -> None:
        deadline = time.monotonic() + _AHEAD_SECONDS
        small = sorted((s, d) for d in sizes for s in sizes[d] if s <= _AHEAD_BATCH_SIZE)
        for options, (size, drafts) in product(self._common_options, small):
            if ranks.any(time.monotonic() > deadline):
                return
            if (shape := RoundShape(size, drafts, options)) not in self.by_shape:
                ranks.attempt(partial(self._round.plan, shape))
                ranks.attempt(partial(self.record, [shape]))
                ranks.attempt(partial(self._replay_once, shape))

    def _replay_once(self, shape: RoundShape) -> None:
        work = partial(self.by_shape[shape].replay, 1)
        self._device.submit(work, waits=False)()
