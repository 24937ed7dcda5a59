"""A burst in flight, and the host buffers that it holds."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from vllm_plugin_zero.executor.device import Timing
from vllm_plugin_zero.executor.queries import QueryInfo, QueryUpdate
from vllm_plugin_zero.executor.state_machine import SpecStepKind


class Choice(NamedTuple):
    """Chooses the number of drafts round by round, on a device that the host can read.

    The scheduler makes this, so that all tensor-parallel ranks choose alike.
    """

    drafts: Sequence[int]  # In ascending order.
    seconds: Sequence[float]  # Of a round with each.
    # [match length, len(drafts)]: the tokens a second that one request can expect.
    rates: np.ndarray
    budget: float  # The seconds that the burst may take.

    def best(self, matches: np.ndarray) -> int:
        """The index into `drafts`, given the match lengths of the live requests."""
        return int(self.rates.take(matches, axis=0, mode="clip").sum(0).argmax())


class Span(NamedTuple):
    """The rounds of a burst that verified this many drafts, and their time."""

    drafts: int
    rounds: int
    seconds: float


@dataclass
class BurstResult:
    queries: list[QueryInfo]
    updates: list[QueryUpdate]
    rounds: int  # The rounds that ran, which may be fewer than planned.
    spans: Sequence[Span]
    kinds: Sequence[SpecStepKind]  # The steps of one round.
    timing: Timing
    # With speculation, [queries, rounds, LOG_WIDTH]: the draft counts of each
    # round. All are 0 in the rounds after a query has finished.
    log: np.ndarray | None = None
    # Each for all returned tokens, query by query, if they were asked for.
    logprobs: Any = None  # vLLM's `LogprobsLists`.
    sampling_masks: Any = None  # vLLM's `SamplingMaskLists`.
    routed_experts: Any = None

    def starts(self) -> list[int]:
        """Where each query's tokens begin among all, and where the last one's end."""
        return [*accumulate((len(update.tokens) for update in self.updates), initial=0)]

    def by_token(self, output: np.ndarray) -> np.ndarray:
        """From [queries, most tokens, ...], a copy of the returned tokens' entries."""
        counts = np.array([len(update.tokens) for update in self.updates])
        return output[np.arange(output.shape[1]) < counts[:, None]]


class Burst:
    """Unpacks its results once, on whichever thread asks first."""

    def __init__(
        self, collect: Callable[[], BurstResult], recording_failed: bool
    ) -> None:
        self._collect, self.recording_failed = collect, recording_failed
        self._result: BurstResult | None = None
        self._lock = threading.Lock()

    def result(self) -> BurstResult:
        with self._lock:
            if self._result is None:
                self._result = self._collect()
            return self._result


@dataclass
class HostSlot:
    """Pinned host buffers for one burst: its row list going in, its results coming out.

    There are several, because the next burst is queued before this one is read.
    """

    members: torch.Tensor
    results: torch.Tensor
    outputs: dict[str, torch.Tensor]  # By the name of their stage.
    burst: Burst | None = None

    def drain(self) -> None:
        """Finish with the burst that last used the slot, even if nobody asks for it."""
        if self.burst is not None:
            self.burst.result()
            self.burst = None
