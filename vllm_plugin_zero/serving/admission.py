"""Refuses a request that would bring the engine down.

`Platform.validate_request` runs too early for this: it knows neither the model nor
the stop ids that are added from it. Python's frontend checks before it sends a request,
which gives a stream its 400. The engine checks again, for the other frontends. This can
go once vLLM checks the same limits.
"""

from collections.abc import Callable
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.serving import engine_admission
from vllm_plugin_zero.serving.request_limits import validate, validate_values


def apply() -> None:
    reason = "refuse a request that would raise inside the engine"
    apply_hijack(InputProcessor, "process_inputs", _process, mode="wrap", reason=reason)
    engine_admission.require(validate_values)
    engine_admission.refuse_undecodable()


def _process(
    original: Callable[..., EngineCoreRequest],
    self: InputProcessor,
    *args: Any,
    **kwargs: Any,
) -> EngineCoreRequest:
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
