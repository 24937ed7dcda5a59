"""Memory for the results of kernels."""

import ctypes
import mmap
from collections.abc import Sequence

import torch

libc = ctypes.CDLL(None, use_errno=True)
libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

_TWO_HUGE_PAGES = 4 << 20


def new_result(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """`torch.empty`, on huge pages if it is large and the system grants them.

    malloc maps a large tensor afresh each time. With small pages, the faults take a
    seventh of an encoder's time.
    """
    result = torch.empty(shape, dtype=dtype)
    if (size := result.nbytes) >= _TWO_HUGE_PAGES:
        libc.madvise(result.data_ptr() & -mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)
    return result
