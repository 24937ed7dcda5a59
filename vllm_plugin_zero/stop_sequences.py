"""The `stop_token_sequences` request option: its format and limits."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

OPTION = "stop_token_sequences"
MAX_SEQUENCES = 16
MAX_SEQUENCE_LEN = 16

# The scheduler asks for a request's sequences at every token.
_decode = lru_cache(maxsize=1024)(json.loads)


def stop_sequences(extra_args: Mapping[str, Any] | None) -> Sequence[Sequence[int]]:
    """The sequences of a request that has been admitted."""
    value = extra_args.get(OPTION) if extra_args else None
    if value is None:
        return ()
    return _decode(value) if isinstance(value, str) else value
