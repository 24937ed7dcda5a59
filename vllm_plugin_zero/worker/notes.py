"""What only a worker can know, gathered for the scheduler during a step."""

from concurrent.futures import Future, wait
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_plugin_zero.engine.messages import Notes
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.worker import ranks

# How long a step that has nothing else to do waits for a grammar to compile.
_PATIENCE_SECONDS = 0.01


class NoteTaker:
    """Keeps the fields of `Notes`, by request id."""

    def __init__(self) -> None:
        # The scheduler holds a request back until a note says that its grammar is ready.
        self.preparing: dict[str, Future[Any]] = {}
        self.declined: dict[str, str] = {}
        self.unprocessed: list[str] = []
        self.failed: dict[str, str] = {}  # Until those requests leave.

    def take(self, step: SchedulerOutput) -> Notes:
        scheduled = step.num_scheduled_tokens
        notes = Notes(
            prepared=self._take_prepared(0 if scheduled else _PATIENCE_SECONDS),
            declined=self.declined,
            unprocessed=self.unprocessed,
            failed={name: why for name, why in self.failed.items() if name in scheduled},
        )
        self.declined, self.unprocessed = {}, []
        return notes

    def forget(self, request_id: str) -> None:
        self.preparing.pop(request_id, None)
        self.failed.pop(request_id, None)

    def _take_prepared(self, patience: float) -> list[str]:
        """The requests that every rank has finished with, in one collective."""
        if not (futures := [*self.preparing.values()]):
            return []
        wait(futures, patience, "FIRST_COMPLETED")
        # By position: under `external_launcher`, each rank has its own request ids.
        by_rank = ranks.gather([_error(f) if f.done() else None for f in futures])
        finished = []
        for name, *errors in zip([*self.preparing], *by_rank, strict=True):
            if None not in errors:
                del self.preparing[name]
                finished.append(name)
                if error := max(errors):
                    logger.warning("A worker could not compile a grammar: %s", error)
                    self.declined[name] = "grammar failed in worker"
        return finished


def _error(future: Future[Any]) -> str:
    return repr(error) if (error := future.exception()) else ""
