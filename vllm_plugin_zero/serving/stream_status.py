"""Gives a bad streamed request its HTTP 400.

vLLM sends a stream's status before the engine's input processor has seen the request,
so a refusal would arrive inside a 200. These patches have the processor look first.
They can go once vLLM validates a request before it starts the response.
"""

import copy
from collections.abc import Callable
from typing import Any

from vllm.entrypoints.generate.base.serving import GenerateBaseServing
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.sampling_params import RequestOutputKind, SamplingParams

from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.upstream import names


def apply() -> None:
    apply_hijack(
        GenerateBaseServing,
        names.LOG_INPUTS,
        _check_and_log,
        mode="wrap",
        reason="handlers call it with the prompt and parameters, before they respond",
    )
    apply_hijack(
        OpenAIServingResponses,
        names.GENERATE_RESPONSE,
        _check_and_generate,
        mode="wrap",
        reason="this handler logs its inputs only once its stream has started",
    )


def _check_and_log(
    original: Callable[..., None],
    self: Any,
    request_id: str,
    inputs: Any,
    params: Any,
    lora_request: Any,
) -> None:
    original(self, request_id, inputs, params, lora_request)
    _check(self, request_id, inputs, params)


def _check_and_generate(
    original: Callable[..., Any],
    self: Any,
    request_id: str,
    engine_input: Any,
    sampling_params: SamplingParams,
    *args: Any,
    **kwargs: Any,
) -> Any:
    _check(self, request_id, engine_input, sampling_params)
    return original(self, request_id, engine_input, sampling_params, *args, **kwargs)


def _check(handler: Any, request_id: str, prompt: Any, params: Any) -> None:
    """Process a streamed request for the errors alone."""
    if (
        isinstance(params, SamplingParams)
        and params.output_kind == RequestOutputKind.DELTA
    ):
        params = copy.copy(params)
        params.structured_outputs = None  # A grammar is too slow to check twice.
        handler.input_processor.process_inputs(request_id, prompt, params, ("generate",))
