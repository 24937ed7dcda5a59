"""Refuses a request that would bring the engine down.

`Platform.validate_request` runs too early for this: it knows neither the model nor
the stop ids that are added from it. Python's frontend checks before it sends a request,
which gives a stream its 400. The Rust frontend runs none of our Python, so the engine
checks again. This can go once vLLM checks the same limits.
"""

from typing import Any

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.serial_utils import MsgpackDecoder

from vllm_plugin_zero.hijack import Original, patches
from vllm_plugin_zero.serving.request_limits import validate, validate_values


@patches(InputProcessor, "process_inputs")
def _process(original: Original, self: InputProcessor, *args: Any, **kwargs: Any) -> Any:
    request = original(self, *args, **kwargs)
    try:
        validate(request, self.model_config)
    except VLLMValidationError:
        if request.mm_features:
            # The renderer counts these items as sent, and would not send them again.
            hashes = [feature.mm_hash for feature in request.mm_features]
            self.renderer.queue_mm_cache_invalidations(hashes)
        raise
    return request


@patches(EngineCore, "preprocess_add_request")
def _admit(original: Original, self: EngineCore, request: EngineCoreRequest) -> Any:
    # vLLM's engine ends just the one request if this raises.
    if isinstance(request, _Undecodable):
        raise VLLMValidationError(request.cause)
    validate_values(request, self.vllm_config.model_config)
    return original(self, request)


class _Undecodable(msgspec.Struct):
    """Stands in for a request until `_admit` refuses it."""

    # vLLM addresses the error by these two.
    request_id: str
    client_index: int
    cause: str


@patches(MsgpackDecoder, "decode")
def _decode(original: Original, self: MsgpackDecoder, bufs: Any) -> Any:
    """End a request that the engine cannot decode, and let the engine read the next.

    `SamplingParams` checks its values as it is decoded, and the Rust frontend leaves some
    of those checks out. The error would end the thread that reads the engine's input.
    """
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
