"""A worker's totals, for `zero_stats`."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from vllm_plugin_zero.engine.record import StepRecord, labelled


class Ledger:
    """The engine reads the outputs of only one rank, so each worker asks for its own
    records. It asks once a step has left the engine's queue, and so never waits."""

    def __init__(self, queue_depth: int) -> None:
        self._queue_depth = queue_depth
        self._pending: deque[Callable[[], StepRecord]] = deque()
        self._totals: Counter[str] = Counter()

    def add(self, record: Callable[[], StepRecord]) -> None:
        self._pending.append(record)
        self._count_until(self._queue_depth)

    def stats(self) -> dict[str, Any]:
        self._count_until(0)
        totals: Any = self._totals
        return {
            "bursts": totals["bursts"],
            "rounds": totals["rounds"],
            "request_rounds": totals["request_rounds"],
            "burst_tokens": totals["tokens:burst"],
            "stock_steps": totals["steps:stock"],
            "fallbacks": labelled(totals, "fallbacks"),
            "step_kinds": labelled(totals, "step_kinds"),
            "proposed": totals["proposed"],
            "accepted": totals["accepted"],
        }

    def device_times(self) -> dict[str, int]:
        """The time in bursts, and waiting for one."""
        self._count_until(0)
        return {
            "busy_microseconds": round(1e6 * self._totals["device_seconds"]),
            "idle_microseconds": round(1e6 * self._totals["host_wait_seconds"]),
        }

    def _count_until(self, pending: int) -> None:
        while len(self._pending) > pending:
            self._totals.update(self._pending.popleft()().counts)
