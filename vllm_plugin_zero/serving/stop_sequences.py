"""Makes the host honour `stop_token_sequences`, with the switch on or off.

These are patches rather than overrides because the stock platform and scheduler
must honour the option too. They can go once vLLM has such an option of its own.
"""

import json
import math
from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched import scheduler
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request, RequestStatus

from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.serving import engine_admission
from vllm_plugin_zero.stop_sequences import OPTION, match, stop_sequences, validate


def apply() -> None:
    apply_hijack(
        SamplingParams,
        "verify",
        _verify,
        mode="wrap",
        reason=f"refuse a malformed {OPTION} before it reaches the engine",
    )
    engine_admission.require(_check_request)
    apply_hijack(
        scheduler,
        "check_stop",
        _check_stop,
        mode="wrap",
        reason=f"end a request whose output ends with one of its {OPTION}",
    )


def check_before_streaming() -> None:
    """Give a malformed value its HTTP 400 where `stream_status` is not applied.

    The vocabulary is unknown this early, so a token id beyond it is refused later.
    """
    reason = f"refuse a malformed {OPTION} before a stream has started"
    apply_hijack(SamplingParams, "from_optional", _build, mode="wrap", reason=reason)


def _build(original: Callable[..., SamplingParams], *args: Any, **kwargs: Any) -> Any:
    params = original(*args, **kwargs)
    _check_params(params, vocab_size=math.inf)
    return params


def _verify(
    original: Callable[..., None],
    self: SamplingParams,
    model_config: ModelConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(self, model_config, *args, **kwargs)
    _check_params(self, model_config.get_vocab_size())


def _check_request(request: EngineCoreRequest, model: ModelConfig) -> None:
    if request.sampling_params is not None:
        _check_params(request.sampling_params, model.get_vocab_size())


def _check_params(params: SamplingParams, vocab_size: float) -> None:
    try:
        validate(params.extra_args, vocab_size)
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter=OPTION) from None


def _check_stop(
    original: Callable[[Request, int], bool], request: Request, max_model_len: int
) -> bool:
    stopped = original(request, max_model_len)
    params = request.sampling_params
    if (
        not params.extra_args
        # A stop id outranks a sequence, which outranks the length limit.
        or request.status == RequestStatus.FINISHED_STOPPED
        or request.num_output_tokens <= params.min_tokens
    ):
        return stopped
    sequence = match(request.output_token_ids, stop_sequences(params.extra_args))
    if sequence is None:
        return stopped
    request.status = RequestStatus.FINISHED_STOPPED
    request.stop_reason = json.dumps(sequence)
    return True
