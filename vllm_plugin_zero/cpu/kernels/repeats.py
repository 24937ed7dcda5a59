"""Finds where a request's last tokens have occurred before."""

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at


@inlined
def shared_tail(a_end: Pointer, b_end: Pointer, limit: int) -> int:
    """How many tokens agree just before two ends, up to `limit`."""
    length = 0
    while length < limit and a_end[-1 - length] == b_end[-1 - length]:
        length += 1
    return length


@inlined
def longest_repeat(tokens: Pointer, count: int, limit: int) -> tuple[int, int]:
    """The length and end of the longest, then latest, earlier copy of the tail."""
    best_length, best_end = 0, 0
    for end in range(count - 1, 0, -1):
        length = shared_tail(at(tokens, end), at(tokens, count), min(limit, end))
        if length > best_length:
            best_length, best_end = length, end
            if length == limit:
                break
    return best_length, best_end
