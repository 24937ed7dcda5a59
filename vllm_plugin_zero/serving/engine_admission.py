"""Refuses a bad request inside the engine, whichever frontend sent it.

vLLM's Rust frontend runs none of our Python, so a check in `InputProcessor` never sees
its requests. vLLM's engine ends just the one request if preparing it raises.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore

from vllm_plugin_zero.hijack.registry import apply_hijack
from vllm_plugin_zero.serving.undecodable import Undecodable

# Raises `VLLMValidationError`. It runs on the thread that reads the engine's input.
Check = Callable[[EngineCoreRequest, ModelConfig], None]
_checks: list[Check] = []


def require(check: Check) -> None:
    """From now on, every request must pass `check` before the scheduler sees it."""
    if check not in _checks:
        _checks.append(check)
    reason = "refuse a bad request that its frontend let through"
    apply_hijack(EngineCore, "preprocess_add_request", _admit, mode="wrap", reason=reason)


def _admit(
    original: Callable[..., Any], self: EngineCore, request: EngineCoreRequest
) -> Any:
    if isinstance(request, Undecodable):
        raise VLLMValidationError(request.cause)
    for check in _checks:
        check(request, self.vllm_config.model_config)
    return original(self, request)
