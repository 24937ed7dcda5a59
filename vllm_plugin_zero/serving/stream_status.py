"""Gives a bad streamed request its HTTP 400.

vLLM sends a stream's status before the engine's input processor has seen the request,
so a refusal would arrive inside a 200. These patches have the processor look first.
They can go once vLLM validates a request before it starts the response.
"""

import copy
from typing import Any

from vllm.entrypoints.generate.base.serving import GenerateBaseServing
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses
from vllm.sampling_params import RequestOutputKind, SamplingParams

from vllm_plugin_zero.hijack import Original, patches
from vllm_plugin_zero.upstream import names


@patches(GenerateBaseServing, names.LOG_INPUTS)
def _check_and_log(
    original: Original,
    self: Any,
    request_id: str,
    inputs: Any,
    params: Any,
    lora_request: Any,
) -> None:
    original(self, request_id, inputs, params, lora_request)
    _check(self, request_id, inputs, params)


@patches(OpenAIServingResponses, names.GENERATE_RESPONSE)
def _check_and_generate(
    original: Original,
    self: Any,
    request_id: str,
    engine_input: Any,
    sampling_params: SamplingParams,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """This handler logs its inputs only once its stream has started."""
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
