"""Tunes glibc's allocator for a model's activations."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# As far as glibc would raise its threshold for mapping a block by itself.
_LARGEST_HEAP_BLOCK = 32 << 20


def keep_activations_on_heap() -> None:
    """Otherwise glibc may return a layer's tensors to the system and map them again for
    the next layer. Those page faults can take a tenth of a prefill."""
    if hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)
