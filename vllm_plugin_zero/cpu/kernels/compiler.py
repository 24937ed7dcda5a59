"""Compiles Python functions to C functions, through Numba's disk cache."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import count
from typing import Any

import numba
from filelock import FileLock
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.ccallback import CFunc
from numba.core.runtime import rtsys
from numba.core.sigutils import normalize_signature
from tqdm import tqdm

from vllm_plugin_zero.cpu.kernels.fingerprint import fingerprint
from vllm_plugin_zero.log import logger

_OPTIONS = {"error_model": "numpy"}
_on_compile: ContextVar[Callable[[], None] | None] = ContextVar("report", default=None)
_cache_failures = count()


@contextmanager
def showing_progress() -> Iterator[None]:
    """Count the kernels that are compiled meanwhile. With a full cache, show nothing."""
    with ExitStack() as stack:
        title = "Compiling CPU kernels, which are kept for the next start"
        bar = cache(lambda: stack.enter_context(tqdm(desc=title, unit=" kernels")))
        stack.callback(_on_compile.reset, _on_compile.set(lambda: bar().update()))
        yield


def inlined(function: Callable[..., Any]) -> Any:
    """Mark a helper that kernels call."""
    return numba.njit(**_OPTIONS, forceinline=True, no_cpython_wrapper=True)(function)


class _KernelCache(FunctionCache):
    """Numba's own key, the date of the kernel's file, misses what the kernel inlines."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        key = fingerprint(function, _OPTIONS)
        # In the name too, so that a save that fails cannot pass off old code as new.
        name = f"{function.__name__}-{key}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, key)
        # Two processes that add versions at once may give both the same cache file.
        self.lock = FileLock(os.path.join(self.cache_path, f"{name}.lock"))

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first import all that it can compile, which finished code does
        # not need. It needs only the runtime's symbols.
        rtsys.initialize(target_context)
        loaded = self._load_overload(sig, target_context)
        if loaded is None and (report := _on_compile.get()) is not None:
            report()
        return loaded


def compile_native(function: Callable[..., Any], signature: Any) -> Any:
    """Return a Numba `CFunc`. A cache that cannot be used costs only time."""
    try:
        compiled = CFunc(function, normalize_signature(signature), {}, dict(_OPTIONS))
        compiled._cache = _KernelCache(function)
        with compiled._cache.lock:
            compiled.compile()
        return compiled
    except numba.core.errors.NumbaError:
        raise
    except Exception as error:  # Unpickling a damaged file can raise anything.
        logger.log(
            logging.DEBUG if next(_cache_failures) else logging.WARNING,
            "Compiling kernels without Numba's disk cache, which slows every start. Set "
            "NUMBA_CACHE_DIR to an empty folder that can be written. The cause: %r",
            error,
        )
        return numba.cfunc(signature, **_OPTIONS)(function)
