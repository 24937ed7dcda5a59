"""Makes the host honour `stop_token_sequences`, with the switch on or off.

This is a patch rather than an override because the stock platform and scheduler
must honour the option too. It can go once vLLM has such an option of its own.
"""

import json
import reprlib
from collections.abc import Iterator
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
    if params and (fault := next(_faults(params.extra_args, vocab_size), None)):
        raise VLLMValidationError(OPTION + fault, parameter=OPTION)


def _faults(extra_args: Any, vocab_size: float) -> Iterator[str]:
    """Only the first may be taken, since each check relies on those before it."""
    try:
        sequences = stop_sequences(extra_args)
    except (ValueError, RecursionError) as error:
        yield f" is not valid JSON: {error}"
    if not isinstance(sequences, list | tuple) or not all(
        isinstance(sequence, list | tuple) for sequence in sequences
    ):
        form = "a list of lists of token ids, such as [[13, 13], [5, 6, 7]]"
        yield f" must be {form}, not {reprlib.repr(sequences)}"
    if len(sequences) > MAX_SEQUENCES:
        yield f" takes at most {MAX_SEQUENCES} sequences, not {len(sequences)}"
    for index, sequence in enumerate(sequences):
        if not 1 <= (count := len(sequence)) <= MAX_SEQUENCE_LEN:
            yield f"[{index}] must have 1 to {MAX_SEQUENCE_LEN} tokens, not {count}"
        for token in sequence:
            if type(token) is not int or not 0 <= token < vocab_size:
                wanted = f"a token id from 0 to {vocab_size - 1}"
                yield f"[{index}] holds {reprlib.repr(token)}, which is not {wanted}"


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
