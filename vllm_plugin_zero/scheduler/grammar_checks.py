"""Lets the threads that make masks run while the scheduler checks a burst's tokens.

With a costly grammar, checking one request's tokens takes about as long as a round. On
few cores the check would keep those threads off the CPU for a whole time slice, and the
device would wait for their masks.
"""

import os
import time
from collections.abc import Callable

from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_plugin_zero.hijack import apply_hijack

_PIECE = 4
# If a piece is checked faster than this, yielding the core costs more than it saves.
COSTLY_PIECE_SECONDS = 6e-5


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
        end, began = start + _PIECE, time.thread_time()
        if not original(self, request, new_token_ids[start:end]):
            return False
        if time.thread_time() - began < COSTLY_PIECE_SECONDS:
            return original(self, request, new_token_ids[end:])
        os.sched_yield()
    return True
