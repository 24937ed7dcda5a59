"""Lets the threads that make masks run while the scheduler checks a burst's tokens.

That check takes about as long as a round for each request. With few cores, the running
burst's masks would wait for it a whole time slice, and the device with them.
"""

import os
from collections.abc import Callable

from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_plugin_zero.hijack import apply_hijack

_PIECE = 4


def install() -> None:
    reason = "give way to the threads that make a running burst's masks"
    apply_hijack(
        StructuredOutputManager, "accept_tokens", _in_pieces, mode="wrap", reason=reason
    )


def _in_pieces(
    original: Callable[..., bool],
    self: StructuredOutputManager,
    request: Request,
    new_token_ids: list[int],
) -> bool:
    structure = request.structured_output_request
    # To find where reasoning ends, vLLM needs the request's last tokens all at once.
    if len(new_token_ids) <= _PIECE or not (structure and structure.reasoning_ended):
        return original(self, request, new_token_ids)
    for start in range(0, len(new_token_ids), _PIECE):
        os.sched_yield()
        if not original(self, request, new_token_ids[start : start + _PIECE]):
            return False
    return True
