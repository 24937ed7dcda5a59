"""Makes the host honour `stop_token_sequences`, with the switch on or off.

These are patches rather than overrides because the stock platform and scheduler
must honour the option too. They can go once vLLM has such an option of its own.
"""

import json
from collections.abc import Callable
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched import scheduler
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.request import Request, RequestStatus

from vllm_plugin_zero.hijack.registry import apply_hijack
from vllm_plugin_zero.stop_sequences import OPTION, match, stop_sequences, validate

# The vocabulary that this process serves over HTTP, if it does.
_served_vocab_size = 2**31


def apply() -> None:
    apply_hijack(
        SamplingParams,
        "_verify_extra_args",
        _verify_early,
        mode="wrap",
        reason="a streamed request is verified only after its status has been sent",
    )
    apply_hijack(
        AsyncLLM,
        "__init__",
        _note_vocabulary,
        mode="wrap",
        reason="SamplingParams does not know the vocabulary when it is made",
    )
    apply_hijack(
        SamplingParams,
        "verify",
        _verify,
        mode="wrap",
        reason=f"refuse a malformed {OPTION} before it reaches the engine",
    )
    apply_hijack(
        scheduler,
        "check_stop",
        _check_stop,
        mode="wrap",
        reason=f"end a request whose output ends with one of its {OPTION}",
    )


def _verify(
    original: Callable[..., None],
    self: SamplingParams,
    model_config: ModelConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(self, model_config, *args, **kwargs)
    _validate(self, model_config.get_vocab_size())


def _verify_early(original: Callable[..., None], self: SamplingParams) -> None:
    original(self)
    _validate(self, _served_vocab_size)


def _note_vocabulary(
    original: Callable[..., None],
    self: AsyncLLM,
    vllm_config: VllmConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    global _served_vocab_size
    _served_vocab_size = vllm_config.model_config.get_vocab_size()
    original(self, vllm_config, *args, **kwargs)


def _validate(params: SamplingParams, vocab_size: int) -> None:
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
