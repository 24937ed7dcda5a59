"""Refuses a bad request inside the engine, whichever frontend sent it.

vLLM's Rust frontend runs none of our Python, so a check in `InputProcessor` never sees
its requests. vLLM's engine ends just the one request if preparing it raises.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.serial_utils import MsgpackDecoder

from vllm_plugin_zero.hijack import apply_hijack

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
    if isinstance(request, _Undecodable):
        raise VLLMValidationError(request.cause)
    for check in _checks:
        check(request, self.vllm_config.model_config)
    return original(self, request)


class _Undecodable(msgspec.Struct):
    """Stands in for a request until `_admit` refuses it."""

    # vLLM addresses the error by these two.
    request_id: str
    client_index: int
    cause: str


def refuse_undecodable() -> None:
    """End a request that the engine cannot decode, and let the engine read the next.

    `SamplingParams` checks its values as it is decoded, and the Rust frontend leaves some
    of those checks out. The error would end the thread that reads the engine's input, and
    with it the server. This can go once vLLM catches that error.
    """
    reason = "end only the request that the engine cannot decode"
    apply_hijack(MsgpackDecoder, "decode", _decode, mode="wrap", reason=reason)


def _decode(original: Callable[..., Any], self: MsgpackDecoder, bufs: Any) -> Any:
    try:
        return original(self, bufs)
    except (VLLMValidationError, msgspec.ValidationError) as error:
        if self.decoder.type is not EngineCoreRequest:
            raise
        # A request travels as an array of its fields, perhaps without the last ones.
        values = msgspec.msgpack.decode(bufs[0], type=list[msgspec.Raw])
        sent = dict(zip(EngineCoreRequest.__struct_fields__, values, strict=False))
        client = sent.get("client_index")
        return _Undecodable(
            msgspec.msgpack.decode(sent["request_id"]),
            0 if client is None else msgspec.msgpack.decode(client),
            str(error),
        )
