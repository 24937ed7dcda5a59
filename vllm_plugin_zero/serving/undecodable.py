"""Ends a request that the engine cannot decode, and lets the engine read the next.

`SamplingParams` checks its values as it is decoded, and the Rust frontend leaves some of
those checks out. The error would end the thread that reads the engine's input, and with
it the server. This can go once vLLM catches that error.
"""

from collections.abc import Callable
from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder

from vllm_plugin_zero.hijack.registry import apply_hijack


class Undecodable(msgspec.Struct):
    """Stands in for a request until `engine_admission` refuses it."""

    # vLLM addresses the error by these two.
    request_id: str
    client_index: int
    cause: str


def apply() -> None:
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
        return Undecodable(
            msgspec.msgpack.decode(sent["request_id"]),
            0 if client is None else msgspec.msgpack.decode(client),
            str(error),
        )
