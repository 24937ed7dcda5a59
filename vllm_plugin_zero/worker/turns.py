"""Times the host's turn: all that it does for one step, without its waits for the device.

A turn begins when the engine's queue has room, which is when an earlier step's output
is ready. It ends when the worker has launched the step.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

from vllm.v1.core.sched.output import SchedulerOutput


@dataclass
class Turn:
    began: float = 0.0
    launched: float = 0.0
    ready: float = 0.0  # When the step's output became ready; 0 until then.

    def note_ready(self) -> None:
        self.ready = perf_counter()


class Turns:
    def __init__(self, queue_depth: int) -> None:
        self._turns = deque([Turn()], maxlen=queue_depth + 1)

    def begin(self, step: SchedulerOutput) -> None:
        turns = self._turns
        turns.append(Turn(perf_counter()))
        if step.scheduled_cached_reqs.req_ids:  # Otherwise the engine may have been idle.
            turns[-1].began = max(turns[0].ready, turns[-2].launched) or turns[-1].began

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Leave a wait for the device out of the turn."""
        start = perf_counter()
        yield
        self._turns[-1].began += perf_counter() - start

    def skip_wait_for_output(self, since: float) -> None:
        """With a grammar, vLLM samples a step only after the last step's output."""
        self._turns[-1].began += max(self._turns[-2].ready - since, 0)

    def end(self) -> Turn:
        self._turns[-1].launched = perf_counter()
        return self._turns[-1]
