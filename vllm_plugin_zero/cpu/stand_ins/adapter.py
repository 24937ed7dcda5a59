"""Fits our kernels to the launch sites of vLLM's."""

from collections.abc import Callable
from typing import Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_plugin_zero.cpu.kernels.launch import Kernel

RUNNER = "vllm.v1.worker.gpu"
SPECULATORS = f"{RUNNER}.spec_decode"
# By the qualified name of vLLM's kernel or function.
STAND_INS: dict[str, Any] = {}


class _TritonLauncher:
    """Takes a Triton kernel's launch, and passes on the arguments ours declares."""

    def __init__(self, ours: Kernel, arg_names: list[str]) -> None:
        if unknown := set(ours.parameters) - {*arg_names, "grid_rows", "grid_columns"}:
            raise TypeError(
                f"vLLM's kernel for {ours.function.__name__} no longer takes {unknown}"
            )
        self._ours, self._arg_names = ours, arg_names

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        if callable(grid):  # It asks for a block size, which only shapes later axes.
            grid = grid({"BLOCK_SIZE": 1})

        def launch(*args: Any, **kwargs: Any) -> None:
            kwargs.update(zip(self._arg_names, args, strict=False), grid_rows=grid[-1])
            kwargs["grid_columns"] = grid[:2][-1]
            self._ours[grid[0]](*(kwargs[p] for p in self._ours.parameters))

        return launch


def replaces_kernel(name: str) -> Callable[[Callable[..., None]], Any]:
    """Make a kernel stand in for vLLM's, whose parameter names it must use.

    It runs on one thread. `stop` is the size of the grid's first axis, and the
    optional parameters `grid_columns` and `grid_rows` those of its second and last.
    """

    def decorate(function: Callable[..., None]) -> Any:
        original = resolve_obj_by_qualname(name)
        STAND_INS[name] = _TritonLauncher(Kernel(function), original.arg_names)
        return STAND_INS[name]

    return decorate


def replaces_function(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a function stand in for one of vLLM's that launches several kernels.

    It gets the original as its first argument, for the cases that it leaves out.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        original = resolve_obj_by_qualname(name)

        def stand_in(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        STAND_INS[name] = stand_in
        return stand_in

    return decorate
