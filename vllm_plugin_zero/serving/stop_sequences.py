"""Makes the host honour `stop_token_sequences`, with the switch on or off.

This is a patch rather than an override because the stock platform and scheduler
must honour the option too. It can go once vLLM has such an option of its own.
"""

import json
import reprlib
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched import scheduler
from vllm.v1.request import Request, RequestStatus

from vllm_plugin_zero.hijack import Original, patches
from vllm_plugin_zero.stop_sequences import (
    MAX_SEQUENCE_LEN,
    MAX_SEQUENCES,
    OPTION,
    stop_sequences,
)


def check_params(params: SamplingParams | None, vocab_size: float) -> None:
    if params and (fault := _fault(params.extra_args, vocab_size)):
        raise VLLMValidationError(OPTION + fault, parameter=OPTION)


def _fault(extra_args: Any, vocab_size: float) -> str | None:
    try:
        sequences = stop_sequences(extra_args)
    except (ValueError, RecursionError) as error:
        return f" is not valid JSON: {error}"
    if not isinstance(sequences, list | tuple) or not all(
        isinstance(sequence, list | tuple) for sequence in sequences
    ):
        form = "a list of lists of token ids, such as [[13, 13], [5, 6, 7]]"
        return f" must be {form}, not {reprlib.repr(sequences)}"
    if len(sequences) > MAX_SEQUENCES:
        return f" takes at most {MAX_SEQUENCES} sequences, not {len(sequences)}"
    for index, sequence in enumerate(sequences):
        if not 1 <= (count := len(sequence)) <= MAX_SEQUENCE_LEN:
            return f"[{index}] must have 1 to {MAX_SEQUENCE_LEN} tokens, not {count}"
        for token in sequence:
            if type(token) is not int or not 0 <= token < vocab_size:
                wanted = f"a token id from 0 to {vocab_size - 1}"
                return f"[{index}] holds {reprlib.repr(token)}, which is not {wanted}"
    return None


@patches(scheduler, "check_stop")
def _check_stop(original: Original, request: Request, max_model_len: int) -> bool:
    stopped = original(request, max_model_len)
    params = request.sampling_params
    if (
        not params.extra_args
        # A stop id outranks a sequence, which outranks the length limit.
        or request.status == RequestStatus.FINISHED_STOPPED
        or request.num_output_tokens <= params.min_tokens
    ):
        return stopped
    output = request.output_token_ids
    last = output[-1]
    for sequence in stop_sequences(params.extra_args):
        if sequence[-1] == last and list(output[-len(sequence) :]) == list(sequence):
            request.status = RequestStatus.FINISHED_STOPPED
            request.stop_reason = json.dumps(sequence)
            return True
    return stopped
