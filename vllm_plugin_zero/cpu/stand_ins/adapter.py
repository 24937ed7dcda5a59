"""Fits our kernels and functions to the call sites of vLLM's.

A stand-in has the parameter names of its original, which `contract.toml` names.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from vllm_plugin_zero.cpu.kernels.launch import Kernel
from vllm_plugin_zero.cpu.refusals import refusal
from vllm_plugin_zero.upstream.contract import original_of

F = TypeVar("F", bound=Callable[..., Any])
_TILE_SIZE = re.compile(r"\w*BLOCK(_SIZE)?(_[A-Z])?|\w+_PO2|TEMPORAL_TILES|PADDED_COLS")
_GRID = "grid_rows", "grid_columns"
# For each original: a function from vLLM's object to ours.
STAND_INS: dict[str, Callable[[Any], Any]] = {}


class Original(NamedTuple):
    """A stand-in takes each of its original's arguments, or lists it here."""

    name: str
    # Of no use on a CPU, or of a feature that the CPU refuses. Tile sizes need no entry.
    ignored: str = ""
    # With any of these off its default, vLLM's own function runs.
    declined: str = ""
    # Arguments that older releases lack, with the value that keeps their behaviour.
    added: Mapping[str, Any] = {}


def replaces_kernel(**differences: Any) -> Callable[[F], F]:
    """Make a kernel stand in for a Triton kernel.

    It runs on one thread. `stop` is the size of the grid's first axis, and the
    optional parameters `grid_columns` and `grid_rows` those of its second and last.
    """

    def launcher(ours: Any, theirs: Any, original: Original) -> TritonLauncher:
        return TritonLauncher(Kernel(ours), theirs.arg_names, original)

    return _replacing(launcher, differences)


def replaces_function(**differences: Any) -> Callable[[F], F]:
    """Make a function stand in for one that launches several kernels.

    It returns NotImplemented for a case that vLLM's function should take.
    """
    return _replacing(fit, differences)


def _replacing(adapt: Any, differences: dict[str, Any]) -> Callable[[F], F]:
    def register(ours: F) -> F:
        original = Original(original_of(ours.__name__), **differences)
        STAND_INS[original.name] = lambda theirs: adapt(ours, theirs, original)
        return ours

    return register


class TritonLauncher:
    """Takes a Triton kernel's launch, and passes on the arguments that ours declares."""

    def __init__(self, ours: Kernel, arg_names: list[str], original: Original) -> None:
        _check(original, {*ours.parameters}.difference(_GRID), arg_names)
        self._ours, self._arg_names, self._added = ours, arg_names, original.added

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        if callable(grid):  # Only the first axis is used, which no block size changes.
            grid = grid({"BLOCK_SIZE": 1})

        def launch(*args: Any, **kwargs: Any) -> None:
            values = {**self._added, **kwargs, "grid_columns": grid[:2][-1]}
            values.update(zip(self._arg_names, args, strict=False), grid_rows=grid[-1])
            self._ours[grid[0]](*(values[name] for name in self._ours.parameters))

        return launch


def fit(
    ours: Callable[..., Any], theirs: Callable[..., Any], original: Original
) -> Callable[..., Any]:
    taken, offered = (inspect.signature(f).parameters for f in (ours, theirs))
    _check(original, taken, offered)
    defaults = {name: parameter.default for name, parameter in offered.items()}
    declined = offered.keys() & original.declined.split()

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        values = {**original.added, **defaults, **kwargs}
        values.update(zip(offered, args, strict=False))
        result = NotImplemented
        if all(values[name] is defaults[name] for name in declined):
            result = ours(*(values[name] for name in taken))
        return theirs(*args, **kwargs) if result is NotImplemented else result

    return stand_in


def _check(original: Original, ours: Collection[str], theirs: Collection[str]) -> None:
    known = {*ours, *original.ignored.split(), *original.declined.split()}
    known.update(filter(_TILE_SIZE.fullmatch, theirs))
    for names, problem in (
        ({*theirs} - known, "whose stand-in does not know"),
        ({*ours} - {*theirs, *original.added}, "which no longer takes"),
    ):
        if names:
            feature = f"{original.name}, {problem} {', '.join(sorted(names))},"
            raise refusal(feature, "Install a vLLM that this plugin supports.")
