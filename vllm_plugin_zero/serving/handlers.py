"""Patches the HTTP handlers, but only in a process that may serve.

Importing them takes a second, which `LLM` and the workers are spared.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM

from vllm_plugin_zero.hijack import apply_hijack


def apply() -> None:
    reason = "patch the HTTP handlers only in a process that may serve"
    apply_hijack(AsyncLLM, "__init__", _init, mode="wrap", reason=reason)


def _init(
    original: Callable[..., None], self: AsyncLLM, *args: Any, **kwargs: Any
) -> None:
    from vllm_plugin_zero.serving import stream_status, token_by_token

    stream_status.apply()
    token_by_token.apply()
    original(self, *args, **kwargs)
