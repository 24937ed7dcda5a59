"""Sleep mode: gives a tensor's pages back to the system, and keeps its address."""

import ctypes
import mmap
import os
from collections.abc import Collection, Iterable
from weakref import WeakSet

import torch
from vllm.device_allocator.sleep_mode_backend import SleepModeBackend
from vllm.utils.math_utils import round_down, round_up

from vllm_plugin_zero.cpu.kernels.results import libc
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.memory import release_freed_memory


class CpuSleepBackend(SleepModeBackend):
    """Nothing moves, so recordings stay valid. Kept weights are on the host already."""

    def __init__(
        self, weights: Iterable[torch.Tensor], kv_caches: Iterable[torch.Tensor]
    ) -> None:
        # As on a GPU, only what the engine allocated is discarded. A weight that is
        # swapped in later may be the trainer's own tensor.
        self._weights = WeakSet(tensor.untyped_storage() for tensor in weights)
        self._kv_caches = WeakSet(tensor.untyped_storage() for tensor in kv_caches)

    def suspend(self, discardable: Collection[int] = ()) -> None:
        _release(s for s in self._weights if s.data_ptr() in discardable)
        self.discard(("kv_cache",))

    def discard(self, tags: tuple[str, ...]) -> None:
        if "kv_cache" in tags:
            _release(self._kv_caches)
        release_freed_memory()

    def resume(self, tags: list[str] | None = None) -> None:
        """The system maps a page of zeros wherever one is next touched."""


def _release(storages: Iterable[torch.UntypedStorage]) -> None:
    error = 0
    for storage in storages:
        # The pages at either end may hold other allocations.
        start = round_up(storage.data_ptr(), mmap.PAGESIZE)
        end = round_down(storage.data_ptr() + storage.nbytes(), mmap.PAGESIZE)
        if start < end and libc.madvise(start, end - start, mmap.MADV_DONTNEED):
            error = ctypes.get_errno()
    if error:  # Such as for locked pages. Raising would leave the engine half asleep.
        logger.warning("Some memory stays in use during sleep: %s", os.strerror(error))
