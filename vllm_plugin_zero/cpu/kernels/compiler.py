"""Compiles Python functions to C functions, through Numba's disk cache."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba

from vllm_plugin_zero.log import logger


def inlined(function: Callable[..., Any]) -> Any:
    """Mark a helper that kernels call."""
    return numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)(
        function
    )


@contextmanager
def _cache_lock() -> Iterator[None]:
    """Two processes that add versions at once may give both the same cache file."""
    folder = os.open(os.path.dirname(__file__), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def compile_native(function: Callable[..., Any], signature: Any) -> Any:
    """Return a Numba `CFunc`. A cache that cannot be used costs only time."""
    try:
        with _cache_lock():
            return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except numba.core.errors.NumbaError:
        raise
    except Exception as error:  # Unpickling a damaged file can raise anything.
        logger.warning(
            "Compiling %s without Numba's disk cache: %r", function.__name__, error
        )
        return numba.cfunc(signature, error_model="numpy")(function)
