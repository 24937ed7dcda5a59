"""Ends open streams at shutdown, so that the server does not wait for them forever.

Before 0.36, vLLM kills the engine, perhaps before it has sent its aborts, and then
cancels the task that would report its death to the streams. A burst delays those aborts.
"""

import inspect

from vllm.utils.async_utils import run_in_loop
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from vllm_plugin_zero.hijack import Original, patches


def is_needed() -> bool:
    return "propagate_error" not in inspect.unwrap(AsyncLLM.shutdown).__code__.co_names


@patches(AsyncLLM, "shutdown")
def _shutdown(original: Original, self: AsyncLLM, timeout: float | None = None) -> None:
    original(self, timeout)
    # `__del__` comes here too, also when construction failed half way.
    if (handler := getattr(self, "output_handler", None)) is not None:
        fail_streams = self.output_processor.propagate_error
        run_in_loop(handler.get_loop(), fail_streams, EngineDeadError())
