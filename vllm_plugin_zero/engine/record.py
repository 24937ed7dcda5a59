"""The record of one step. `zero_stats`, the log line, Prometheus and the report all
derive their figures from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_plugin_zero.executor.buffers import ACCEPTED, PROPOSED
from vllm_plugin_zero.executor.burst import BurstResult, Span
from vllm_plugin_zero.executor.device import Timing
from vllm_plugin_zero.executor.state_machine import SpecStepKind

# By a counter's name, followed by ":" and the value of its label if it has one.
Counts = dict[str, float]


class Rounds(NamedTuple):
    """The rounds that a step ran."""

    members: Sequence[str]
    # For each member: its tokens, and the rounds in which it took part.
    gained: list[int]
    attended: list[int]
    number: int
    spans: Sequence[Span]  # The same rounds, by their number of drafts.
    kinds: Sequence[SpecStepKind]  # The steps of one round.
    timing: Timing
    log: np.ndarray | None  # As in `BurstResult`, with a row for each member.

    @classmethod
    def of(cls, members: Sequence[str], parts: Sequence[BurstResult]) -> "Rounds":
        """A batch above the largest recording runs in several parts."""
        updates = [update for part in parts for update in part.updates]
        longest = max(parts, key=lambda part: part.rounds)
        busy = sum(part.timing.busy for part in parts)
        log, spans = longest.log, longest.spans
        if len(parts) > 1:
            spans = [span._replace(seconds=busy) for span in spans]
            # On the CPU a part ends once its own requests have.
            own = [(p.log, longest.rounds - p.rounds) for p in parts if p.log is not None]
            logs = [np.pad(log, [(0, 0), (0, short), (0, 0)]) for log, short in own]
            log = np.concatenate(logs) if len(logs) == len(parts) else None
        return cls(
            members,
            [len(update.tokens) for update in updates],
            [update.rounds for update in updates],
            longest.rounds,
            spans,
            longest.kinds,
            parts[0].timing._replace(busy=busy),
            log,
        )

    def counts(self) -> Counts:
        counts: Counts = {"device_seconds": self.timing.busy}
        # A burst that was queued past the end of all its requests is empty.
        if not (tokens := sum(self.gained)):
            return counts
        counts |= {"bursts": 1, "rounds": self.number, "tokens:burst": tokens}
        counts["host_wait_seconds"] = self.timing.waited
        counts["request_rounds"] = sum(self.attended)
        for kind in self.kinds:
            counts[f"step_kinds:{kind.name}"] = self.number * self.kinds.count(kind)
        if self.log is not None:
            proposed, accepted = self.log[..., PROPOSED], self.log[..., ACCEPTED]
            counts["proposed"] = int(proposed.sum())
            # Filler that happens to be right is no accepted proposal.
            counts["accepted"] = int(np.minimum(accepted, proposed).sum())
        return counts


class StockStep(NamedTuple):
    has_prefill: bool
    fallback: str | None  # If it only decodes: why a round could not do its work.
    # Whether earlier work still ran when the host had launched the forward pass. If so,
    # the host did not wait for that work.
    overlapped: bool = False
    # The device's time for that pass, if it kept up with the host's launches, or 0.
    paced_seconds: float = 0.0
    waited: float = 0.0  # The device's idle time before that pass.

    def counts(self) -> Counts:
        if self.has_prefill:
            return {"steps:stock": 1, "step_kinds:PREFILL": 1}
        reason = {f"fallbacks:{self.fallback}": 1} if self.fallback else {}
        return {"steps:stock": 1, **reason}


class StepRecord:
    """A step has rounds, a stock step, both in that order, or no work at all."""

    def __init__(
        self,
        rounds: Rounds | None = None,
        stock: StockStep | None = None,
        host_may_have_waited: bool = False,  # For the last step, before these rounds.
    ) -> None:
        self.rounds, self.stock = rounds, stock
        self.host_may_have_waited = host_may_have_waited
        self.counts = rounds.counts() if rounds else {}
        if stock:
            self.counts |= stock.counts()
        elif "bursts" in self.counts:
            self.counts["steps:burst"] = 1


def labelled(counts: Counts, name: str) -> Counts:
    """The counts of the counter `name`, by label."""
    split = ((key.partition(":"), count) for key, count in counts.items())
    return {label: count for (counter, _, label), count in split if counter == name}
