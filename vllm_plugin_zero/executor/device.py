"""What the executor needs from a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import NamedTuple, Protocol

import torch

# Launches recorded work once.
Graph = Callable[[], object]
# Runs a recorded round up to the given number of times, and returns how often it did.
Replay = Callable[[int], int]


class Lap(NamedTuple):
    """A point among the device's work."""

    seconds: Callable[[], float]  # Since the lap before. Waits for this one.
    caught_up: bool  # Whether the device had passed the lap before, when this was set.


class Timing(NamedTuple):
    """In seconds, on the device."""

    busy: float
    waited: float  # For the host to launch this work.


# Blocks until submitted work is done.
Wait = Callable[[], Timing]


class Device(Protocol):
    torch_device: torch.device
    # Whether a shape may be recorded at first use rather than at start-up.
    records_on_demand: bool
    # How many threads may share the host's work within a round.
    host_threads: int

    def kernels(self, stage: str) -> ModuleType:
        """The module with a stage's kernels. Each device has the same names."""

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

    def lap(self) -> Lap:
        """Set a lap after all launches so far."""

    def is_busy(self) -> bool:
        """Whether submitted work, or any before the last lap, has yet to end."""

    def mark(self) -> Callable[[], object]:
        """Within submitted work: a function that waits for all launches so far."""

    def known_done(self, members: torch.Tensor, done: torch.Tensor) -> bool:
        """Whether all `members` have finished, if the host can tell without waiting."""

    def fence(self) -> None:
        """Order the caller's next tensor operations after the submitted work."""

    def bind_thread(self) -> None:
        """Prepare a new thread for using this device."""


def timed(device: Device, work: Callable[[], object]) -> Wait:
    before = device.lap()
    work()
    after = device.lap()
    return lambda: Timing(after.seconds(), before.seconds() * before.caught_up)
