"""What stages do for a request in the background, such as compiling its grammar."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any

from vllm_plugin_zero.log import logger
from vllm_plugin_zero.worker.ranks import TensorParallelRanks


class Preparations:
    """The scheduler holds a request back until a worker reports that it is prepared."""

    def __init__(self) -> None:
        self._futures: dict[str, Sequence[Future[Any]]] = {}

    def add(self, request_id: str, futures: Sequence[Future[Any]]) -> None:
        self._futures[request_id] = futures

    def discard(self, request_id: str) -> None:
        self._futures.pop(request_id, None)

    def take_finished(self, patience: float = 0) -> dict[str, bool]:
        """The requests that every rank has finished with, and whether all succeeded.

        This is one collective, however many requests there are, and none without any.
        """
        if not self._futures:
            return {}
        running = [future for own in self._futures.values() for future in own]
        wait(running, patience, "FIRST_COMPLETED")
        # By position: under `external_launcher`, each rank has its own request ids.
        by_rank = TensorParallelRanks().gather([*map(_outcome, self._futures.values())])
        finished = {
            request_id: all(outcomes)
            for request_id, *outcomes in zip(self._futures, *by_rank, strict=True)
            if None not in outcomes
        }
        for request_id in finished:
            del self._futures[request_id]
        return finished


def _outcome(futures: Sequence[Future[Any]]) -> bool | None:
    done = all(future.done() for future in futures)
    return all(map(_succeeded, futures)) if done else None


def _succeeded(future: Future[Any]) -> bool:
    if (error := future.exception()) is not None:
        logger.warning("A worker could not prepare a request for bursts: %r", error)
    return error is None
