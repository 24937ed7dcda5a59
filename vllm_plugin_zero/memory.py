"""How much freed memory the process holds on to."""

import ctypes


def release_freed_memory() -> None:
    """glibc holds on to freed blocks that lie between live ones."""
    if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
