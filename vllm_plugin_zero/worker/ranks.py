"""Agreement among tensor-parallel workers."""

from collections.abc import Callable
from typing import TypeVar

import torch
from vllm.distributed.parallel_state import get_tp_group

from vllm_plugin_zero.log import logger

T = TypeVar("T")


class RankFailure(RuntimeError):
    """An action failed on only some ranks, or on all with different errors."""


class _Failure(str):
    """What a failed rank sends, whichever value the other ranks are gathering."""


class TensorParallelRanks:
    """A rank that gave up alone would leave the others waiting in the next collective."""

    _failure_is_shared = False

    def attempt(self, action: Callable[[], object]) -> None:
        self._failure_is_shared = False
        try:
            action()
        except Exception as error:
            if not self._failure_is_shared:  # By a `gather` within `action`.
                self.gather(_Failure(repr(error)))
            raise
        self.gather(None)

    def any(self, condition: bool) -> bool:
        return any(self.gather(condition))

    def gather(self, value: T) -> list[T]:
        group = get_tp_group()
        values = [value] * group.world_size
        if group.world_size > 1:
            if isinstance(value, _Failure):  # The others may be stuck in an all-reduce.
                logger.warning("Waiting to tell the other ranks of %s", value)
            torch.distributed.all_gather_object(values, value, group.cpu_group)
        for rank, sent in enumerate(values):
            if isinstance(sent, _Failure):
                self._failure_is_shared = True
                if values.count(sent) < len(values):
                    raise RankFailure(f"rank {rank} failed with {sent}")
        return values
