"""Agreement among tensor-parallel workers."""

from collections.abc import Callable
from typing import TypeVar

import torch
from vllm.distributed.parallel_state import get_tp_group

T = TypeVar("T")


class RankFailure(RuntimeError):
    """An action failed on another rank."""


class TensorParallelRanks:
    """A rank that gave up alone would leave the others waiting in the next collective."""

    def attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except Exception as error:
            self.gather(repr(error))
            raise
        for rank, error_text in enumerate(self.gather(None)):
            if error_text is not None:
                raise RankFailure(f"rank {rank} failed with {error_text}")

    def any(self, condition: bool) -> bool:
        return any(self.gather(condition))

    def gather(self, value: T) -> list[T]:
        group = get_tp_group()
        values = [value] * group.world_size
        if group.world_size > 1:
            torch.distributed.all_gather_object(values, value, group.cpu_group)
        return values
