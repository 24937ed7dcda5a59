"""What the executor needs from a device."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import NamedTuple, Protocol

import torch

# Launches recorded work once.
Graph = Callable[[], object]
# Runs a recorded round up to the given number of times, and returns how often it did.
Replay = Callable[[int], int]


class Timing(NamedTuple):
    """In seconds, on the device."""

    busy: float
    gap: float  # Since the end of the work that was submitted before.
    # A time of `time.perf_counter` at which the work was seen to have begun.
    begun_by: float = math.inf


# Blocks until submitted work is done.
Wait = Callable[[], Timing]


class Device(Protocol):
    torch_device: torch.device
    # Whether a shape may be recorded at first use rather than at start-up.
    records_on_demand: bool
    # How many threads may share the host's work within a round.
    host_threads: int

    def kernels(self, stage: str) -> ModuleType:
        """The module with a stage's kernels. Each device has the same functions."""

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        """Host memory that copies to and from the device without blocking."""

    def recording(self) -> AbstractContextManager[object]:
        """The context in which rounds are recorded at start-up."""

    def record(self, function: Callable[[], None]) -> Graph:
        """Record what `function` launches, without running it."""

    def damage(self) -> str | None:
        """After an error at start-up: why not even stock steps can run, if so."""

    def loop(
        self, graphs: Sequence[Graph], members: torch.Tensor, done: torch.Tensor
    ) -> Replay:
        """Repeat `graphs` in order. It may end early once all `members` are done."""

    def submit(self, work: Callable[[], object], waits: bool) -> Wait:
        """Run `work` on the dedicated stream, after all that came before.

        `waits` says that `work` waits for marks.
        """

    def mark(self) -> Callable[[], object]:
        """Within submitted work: a function that waits for all launches so far."""

    def known_done(self, members: torch.Tensor, done: torch.Tensor) -> bool:
        """Whether all `members` have finished, if the host can tell without waiting."""

    def fence(self) -> None:
        """Order the caller's next tensor operations after the submitted work."""

    def bind_thread(self) -> None:
        """Prepare a new thread for using this device."""
