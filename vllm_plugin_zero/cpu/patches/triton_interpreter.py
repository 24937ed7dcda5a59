"""Lets Triton's interpreter work although Triton was imported before vLLM.

`triton.jit` reads TRITON_INTERPRET as it decorates. If a script imports Triton
first, helpers such as `tl.max` are already compiler-only functions, which raise
when an interpreted kernel calls them.
"""

from functools import cache
from typing import Any

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

from vllm_plugin_zero.hijack import patches

_interpreted = cache(InterpretedFunction)


@patches(JITFunction, "__call__", "replace")
def _call(self: JITFunction, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(self.fn)(*args, **kwargs)
