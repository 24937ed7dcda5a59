"""The `stop_token_sequences` request option: its format, limits and matching."""

import json
import reprlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

OPTION = "stop_token_sequences"
MAX_SEQUENCES = 16
MAX_SEQUENCE_LEN = 16

# The scheduler asks for a request's sequences at every token.
_decode = lru_cache(maxsize=1024)(json.loads)


def stop_sequences(extra_args: Mapping[str, Any] | None) -> Sequence[Sequence[int]]:
    """The sequences of a request that has passed `validate`."""
    value = extra_args.get(OPTION) if extra_args else None
    if value is None:
        return ()
    return _decode(value) if isinstance(value, str) else value


def validate(extra_args: Mapping[str, Any] | None, vocab_size: float) -> None:
    """Raise ValueError, naming the cause, unless the option is absent or sound."""
    try:
        sequences = stop_sequences(extra_args)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{OPTION} is not valid JSON: {error}") from None
    if not isinstance(sequences, list | tuple) or not all(
        isinstance(sequence, list | tuple) for sequence in sequences
    ):
        raise ValueError(
            f"{OPTION} must be a list of lists of token ids, such as "
            f"[[13, 13], [5, 6, 7]], not {reprlib.repr(sequences)}"
        )
    if len(sequences) > MAX_SEQUENCES:
        raise ValueError(
            f"{OPTION} takes at most {MAX_SEQUENCES} sequences, not {len(sequences)}"
        )
    for index, sequence in enumerate(sequences):
        if not 1 <= len(sequence) <= MAX_SEQUENCE_LEN:
            raise ValueError(
                f"{OPTION}[{index}] must have 1 to {MAX_SEQUENCE_LEN} tokens, "
                f"not {len(sequence)}"
            )
        for token in sequence:
            if type(token) is not int or not 0 <= token < vocab_size:
                raise ValueError(
                    f"{OPTION}[{index}] holds {reprlib.repr(token)}, which is not "
                    f"a token id from 0 to {vocab_size - 1}"
                )


def match(
    output: Sequence[int], sequences: Sequence[Sequence[int]]
) -> Sequence[int] | None:
    """The first of `sequences` that `output` ends with."""
    last = output[-1]
    for sequence in sequences:
        if sequence[-1] == last and list(output[-len(sequence) :]) == list(sequence):
            return sequence
    return None
