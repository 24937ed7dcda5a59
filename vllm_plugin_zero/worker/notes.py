"""What only a worker can know, gathered for the scheduler during a step."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_plugin_zero.engine.messages import Notes
from vllm_plugin_zero.worker.preparations import Preparations

# How long a step that has nothing else to do waits for a grammar to compile.
_PATIENCE_SECONDS = 0.01


class NoteTaker:
    def __init__(self) -> None:
        self._preparations = Preparations()
        self._declined: dict[str, str] = {}
        self._unprocessed: list[str] = []
        # Requests whose results are void in every step until they leave, with the cause.
        self.failed: dict[str, str] = {}

    def await_preparation(self, request_id: str, futures: Sequence[Future[Any]]) -> None:
        self._preparations.add(request_id, futures)

    def decline(self, request_ids: Iterable[str], reason: str) -> None:
        self._declined |= dict.fromkeys(request_ids, reason)

    def unprocessed(self, request_id: str) -> None:
        self._unprocessed.append(request_id)

    def forget(self, request_id: str) -> None:
        self._preparations.discard(request_id)
        self.failed.pop(request_id, None)

    def take(self, step: SchedulerOutput, turn: float, rows: int | None) -> Notes:
        scheduled = step.num_scheduled_tokens
        finished = self._preparations.take_finished(0 if scheduled else _PATIENCE_SECONDS)
        broken = (name for name, succeeded in finished.items() if not succeeded)
        self.decline(broken, "grammar failed in worker")
        notes = Notes(
            has_recordings=rows is not None,
            rows=rows or 0,
            turn=turn,
            prepared=[*finished],
            declined=self._declined,
            unprocessed=self._unprocessed,
            failed={name: why for name, why in self.failed.items() if name in scheduled},
        )
        self._declined, self._unprocessed = {}, []
        return notes
