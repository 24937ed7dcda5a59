"""A digest of everything that a kernel's machine code is built from.

It is taken from the loaded objects, not from their files, which may have been edited
since the import.
"""

import hashlib
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np

# Their versions stand for their code.
_LIBRARIES = {"llvmlite", "numba", "numpy", *sys.stdlib_module_names}
# Numba's own key has the processor, but none of these.
_SETTINGS = "OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT"


def fingerprint(*roots: Any) -> str:
    """Changes with `roots`, and with any helper or constant that they reach."""
    versions = sys.version, llvmlite.__version__, numba.__version__, np.__version__
    settings = [getattr(numba.config, name) for name in _SETTINGS]
    text = "\n".join(_describe((roots, versions, settings), {}))
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _describe(value: Any, seen: dict[FunctionType, int]) -> Iterator[str]:
    if hasattr(value, "__wrapped__"):  # An inlined helper or an intrinsic.
        yield repr(getattr(value, "targetoptions", None))
        yield from _describe(value.__wrapped__, seen)
    elif isinstance(value, FunctionType):
        yield from _describe_function(value, seen)
    elif isinstance(value, CodeType):
        yield repr((value.co_code, value.co_names, value.co_varnames))
        yield from _describe(value.co_consts, seen)
    elif isinstance(value, tuple | list):
        yield f"{len(value)} items"
        for item in value:
            yield from _describe(item, seen)
    elif isinstance(value, dict):
        yield from _describe(list(value.items()), seen)
    elif isinstance(value, set | frozenset):
        yield from sorted(map(repr, value))
    elif isinstance(value, np.ndarray):  # Its repr leaves out the middle.
        yield repr((value.dtype, value.tolist()))
    else:
        yield value.__name__ if isinstance(value, ModuleType) else repr(value)


def _describe_function(
    function: FunctionType, seen: dict[FunctionType, int]
) -> Iterator[str]:
    if _is_library(function.__module__):
        yield f"{function.__module__}.{function.__qualname__}"
        return
    if function in seen:
        yield f"function {seen[function]}"
        return
    seen[function] = len(seen)
    names = sorted(set(_names(function.__code__)))
    used = [cell.cell_contents for cell in function.__closure__ or ()]
    used += [function.__globals__[name] for name in names if name in function.__globals__]
    for value in used:  # Grows by what is read as `module.name`.
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            members = [vars(value)[name] for name in names if name in vars(value)]
            used += [m for m in members if not (isinstance(m, ModuleType) and m in used)]
    defaults = function.__defaults__, function.__kwdefaults__
    yield from _describe((function.__code__, defaults, used), seen)


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` and its inner functions name."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
