"""What the executor needs from a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch

from vllm_plugin_zero.executor.buffers import (
    CommitArgs,
    LogprobArgs,
    NgramArgs,
    PrepareArgs,
    PublishArgs,
)

# Runs a recorded round up to the given number of times, and returns how often it did.
Replay = Callable[[int], int]


class Timing(NamedTuple):
    """In seconds, on the device."""

    busy: float
    idle_before: float


# Blocks until submitted work is done.
Wait = Callable[[], Timing]


class Device(Protocol):
    torch_device: torch.device
    # Whether a shape may be recorded at first use rather than at start-up.
    records_on_demand: bool

    def host_buffer(self, like: torch.Tensor) -> torch.Tensor:
        """Host memory that copies to and from the device without blocking."""

    def recording(self) -> AbstractContextManager[Any]:
        """The context in which rounds are recorded at start-up."""

    def record(self, function: Callable[[], None]) -> Replay:
        """Record what `function` launches, without running it."""

    def submit(self, work: Callable[[], object], follows: bool) -> Wait:
        """Run `work` on the dedicated stream, after all that came before.

        `follows` says that nothing ran since the last submission, so that the time
        between the two was idle.
        """

    def known_done(self, members: torch.Tensor, done: torch.Tensor) -> bool:
        """Whether all `members` have finished, if the host can tell without waiting."""

    def fence(self) -> None:
        """Order the caller's next tensor operations after the submitted work."""

    def bind_thread(self) -> None:
        """Prepare a new thread for waiting on this device."""

    def prepare(self, rows: int, args: PrepareArgs) -> None: ...

    def commit(self, rows: int, args: CommitArgs) -> None: ...

    def publish(self, rows: int, args: PublishArgs) -> None: ...

    def measure_ngram(self, rows: int, args: NgramArgs) -> None: ...

    def keep_logprobs(self, rows: int, args: LogprobArgs) -> None: ...


def zero_overhead_stream(device: torch.device | str) -> Any:
    """The device's one dedicated stream: a `torch.cuda.Stream`, or a `CpuStream`."""
    device = torch.device(device)
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return _cuda_stream(index)
    if device.type == "cpu":
        from vllm_plugin_zero.cpu.stream import cpu_stream

        return cpu_stream()
    raise ValueError(f"device={device} has no dedicated stream: use cuda or cpu")


@cache
def _cuda_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)
