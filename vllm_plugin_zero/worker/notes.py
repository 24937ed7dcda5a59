"""What only a worker can know, gathered for the scheduler during a step."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_plugin_zero.engine.messages import Notes
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.worker.ranks import TensorParallelRanks

# How long a step that has nothing else to do waits for a grammar to compile.
_PATIENCE_SECONDS = 0.01


class NoteTaker:
    def __init__(self) -> None:
        # What stages do for a request in the background, such as compiling its grammar.
        # The scheduler holds the request back until a note says that it is prepared.
        self._preparing: dict[str, Sequence[Future[Any]]] = {}
        self._declined: dict[str, str] = {}
        self._unprocessed: list[str] = []
        # Requests whose results are void in every step until they leave, with the cause.
        self.failed: dict[str, str] = {}

    def await_preparation(self, request_id: str, futures: Sequence[Future[Any]]) -> None:
        self._preparing[request_id] = futures

    def decline(self, request_ids: Iterable[str], reason: str) -> None:
        self._declined |= dict.fromkeys(request_ids, reason)

    def unprocessed(self, request_id: str) -> None:
        self._unprocessed.append(request_id)

    def forget(self, request_id: str) -> None:
        self._preparing.pop(request_id, None)
        self.failed.pop(request_id, None)

    def take(self, step: SchedulerOutput) -> Notes:
        scheduled = step.num_scheduled_tokens
        finished = self._take_prepared(0 if scheduled else _PATIENCE_SECONDS)
        broken = (name for name, succeeded in finished.items() if not succeeded)
        self.decline(broken, "grammar failed in worker")
        notes = Notes(
            prepared=[*finished],
            declined=self._declined,
            unprocessed=self._unprocessed,
            failed={name: why for name, why in self.failed.items() if name in scheduled},
        )
        self._declined, self._unprocessed = {}, []
        return notes

    def _take_prepared(self, patience: float) -> dict[str, bool]:
        """The requests that every rank has finished with, and whether all succeeded.

        This is one collective, however many requests there are, and none without any.
        """
        if not self._preparing:
            return {}
        running = [future for own in self._preparing.values() for future in own]
        wait(running, patience, "FIRST_COMPLETED")
        # By position: under `external_launcher`, each rank has its own request ids.
        by_rank = TensorParallelRanks().gather([*map(_outcome, self._preparing.values())])
        finished = {
            request_id: all(outcomes)
            for request_id, *outcomes in zip(self._preparing, *by_rank, strict=True)
            if None not in outcomes
        }
        for request_id in finished:
            del self._preparing[request_id]
        return finished


def _outcome(futures: Sequence[Future[Any]]) -> bool | None:
    done = all(future.done() for future in futures)
    return all(map(_succeeded, futures)) if done else None


def _succeeded(future: Future[Any]) -> bool:
    if (error := future.exception()) is not None:
        logger.warning("A worker could not prepare a request for bursts: %r", error)
    return error is None
