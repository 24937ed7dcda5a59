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

# A library's version stands for its code in the key.
_LIBRARIES = {"llvmlite", "numba", "numpy", *sys.stdlib_module_names}
# Numba's own key has the processor, but none of these.
_SETTINGS = "OPT", "BOUNDSCHECK", "LOOP_VECTORIZE", "SLP_VECTORIZE", "DEBUGINFO_DEFAULT"


def fingerprint(*roots: Any) -> str:
    """Changes with `roots`, and with any helper or constant that they reach."""
    versions = sys.version, llvmlite.__version__, numba.__version__, np.__version__
    settings = [getattr(numba.config, name) for name in _SETTINGS]
    description = _Description()
    description.add((roots, versions, settings))
    return hashlib.sha256("\n".join(description.lines).encode()).hexdigest()[:24]


class _Description:
    """Text that is the same in every process for the same code and values."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._seen: dict[FunctionType, int] = {}

    def add(self, value: Any) -> None:
        if isinstance(value, tuple | list):
            self.lines.append(f"{len(value)} items")
            for item in value:
                self.add(item)
        elif isinstance(value, ModuleType):
            self.lines.append(value.__name__)
        elif hasattr(value, "__wrapped__"):  # An inlined helper or an intrinsic.
            self.lines.append(repr(getattr(value, "targetoptions", None)))
            self.add(value.__wrapped__)
        elif isinstance(value, FunctionType):
            self._add_function(value)
        elif isinstance(value, CodeType):
            self.lines.append(repr((value.co_code, value.co_names, value.co_varnames)))
            self.add(value.co_consts)
        elif isinstance(value, dict):
            self.add(list(value.items()))
        elif isinstance(value, set | frozenset):
            self.add(sorted(value, key=repr))
        elif isinstance(value, np.ndarray):  # An array's repr leaves out the middle.
            self.lines.append(repr((value.dtype, value.tolist())))
        else:
            self.lines.append(repr(value))

    def _add_function(self, function: FunctionType) -> None:
        if _is_library(function.__module__):
            self.lines.append(f"{function.__module__}.{function.__qualname__}")
        elif function in self._seen:
            self.lines.append(f"function {self._seen[function]}")
        else:
            self._seen[function] = len(self._seen)
            defaults = function.__defaults__, function.__kwdefaults__
            # The named tuples that it takes. Numba's index pickles them by their path.
            groups = [
                (repr(kind), kind._fields)
                for kind in function.__annotations__.values()
                if hasattr(kind, "_fields")
            ]
            self.add((function.__code__, defaults, groups, _values_used(function)))


def _values_used(function: FunctionType) -> list[Any]:
    names = sorted(set(_names(function.__code__)))
    used = [cell.cell_contents for cell in function.__closure__ or ()]
    used += [function.__globals__[name] for name in names if name in function.__globals__]
    modules = set()
    for value in used:  # Grows by what is read as `module.name`.
        if isinstance(value, ModuleType) and value not in modules:
            modules.add(value)
            if not _is_library(value.__name__):
                used += [vars(value)[name] for name in names if name in vars(value)]
    return used


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` and its inner functions name."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES
