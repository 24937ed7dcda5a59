"""Marks in a device's work, read only once the device has passed them."""

import time
from typing import Any, Protocol

import torch


class Clock(Protocol):
    def mark(self) -> Any: ...

    def reached(self, mark: Any) -> bool: ...

    def wait(self, mark: Any) -> None: ...

    def between(self, first: Any, second: Any) -> float: ...


class CudaClock:
    def mark(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def reached(self, mark: torch.cuda.Event) -> bool:
        return mark.query()

    def wait(self, mark: torch.cuda.Event) -> None:
        mark.synchronize()

    def between(self, first: torch.cuda.Event, second: torch.cuda.Event) -> float:
        return first.elapsed_time(second) / 1e3


class CpuClock:
    """A stock step runs on the calling thread, and a burst reports its own time."""

    def mark(self) -> float:
        return time.perf_counter()

    def reached(self, mark: float) -> bool:
        return True

    def wait(self, mark: float) -> None:
        pass

    def between(self, first: float, second: float) -> float:
        return second - first


def device_clock(device: torch.device) -> Clock | None:
    return {"cuda": CudaClock(), "cpu": CpuClock()}.get(device.type)  # type: ignore[return-value]
