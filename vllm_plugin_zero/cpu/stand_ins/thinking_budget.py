"""Stand-ins for the kernels that end a reasoning section at its budget."""

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at
from vllm_plugin_zero.cpu.stand_ins.adapter import replaces_kernel

# A request's committed tokens, their number, and the drafts that follow them.
Text = tuple[Pointer, int, Pointer]


@inlined
def _matches(text: Text, position: int, marker: Pointer, length: int) -> bool:
    history, committed, drafts = text
    for j in range(length):
        place = position + j
        token = history[place] if place < committed else drafts[place - committed]
        if token != marker[j]:
            return False
    return True


@inlined
def _last(
    text: Text, first: int, end: int, marker: Pointer, length: int, known: int
) -> int:
    """Where the last marker between `first` and `end` starts, or else `known`."""
    for position in range(end - length, max(first, 0) - 1, -1):
        if _matches(text, position, marker, length):
            return position
    return known


@replaces_kernel()
def find_markers(
    start: int,
    stop: int,
    req_ids_ptr: Pointer,
    thinking_token_budget_ptr: Pointer,
    all_token_ids_ptr: Pointer,
    all_token_ids_stride: int,
    total_len_ptr: Pointer,
    cached_last_start_ptr: Pointer,
    cached_last_end_ptr: Pointer,
    cached_scan_pos_ptr: Pointer,
    reasoning_start_token_ids_ptr: Pointer,
    natural_reasoning_end_token_ids_ptr: Pointer,
    START_LEN: int,
    NATURAL_END_LEN: int,
    MAX_LEN: int,
) -> None:
    for i in range(start, stop):
        row = req_ids_ptr[i]
        if thinking_token_budget_ptr[row] < 0:
            continue
        history, length = (
            at(all_token_ids_ptr, row * all_token_ids_stride),
            total_len_ptr[row],
        )
        if cached_scan_pos_ptr[row] > length:
            cached_scan_pos_ptr[row] = 0
            cached_last_start_ptr[row] = cached_last_end_ptr[row] = -1
        text, first = (history, length, history), cached_scan_pos_ptr[row]
        opening, closing = (
            reasoning_start_token_ids_ptr,
            natural_reasoning_end_token_ids_ptr,
        )
        opened, closed = cached_last_start_ptr[row], cached_last_end_ptr[row]
        cached_last_start_ptr[row] = _last(
            text, first, length, opening, START_LEN, opened
        )
        cached_last_end_ptr[row] = _last(
            text, first, length, closing, NATURAL_END_LEN, closed
        )
        cached_scan_pos_ptr[row] = max(length - MAX_LEN + 1, 0)


@replaces_kernel()
def force_end(
    start: int,
    stop: int,
    logits_ptr: Pointer,
    logits_stride: int,
    expanded_idx_mapping_ptr: Pointer,
    thinking_token_budget_ptr: Pointer,
    all_token_ids_ptr: Pointer,
    all_token_ids_stride: int,
    total_len_ptr: Pointer,
    input_ids_ptr: Pointer,
    expanded_local_pos_ptr: Pointer,
    cached_last_start_ptr: Pointer,
    cached_last_end_ptr: Pointer,
    reasoning_start_token_ids_ptr: Pointer,
    natural_reasoning_end_token_ids_ptr: Pointer,
    reasoning_end_token_ids_ptr: Pointer,
    START_LEN: int,
    NATURAL_END_LEN: int,
    END_LEN: int,
) -> None:
    for i in range(start, stop):
        row, step = expanded_idx_mapping_ptr[i], expanded_local_pos_ptr[i]
        budget, committed = thinking_token_budget_ptr[row], total_len_ptr[row]
        if budget < 0:
            continue
        history, length = (
            at(all_token_ids_ptr, row * all_token_ids_stride),
            committed + step,
        )
        text = history, committed, at(input_ids_ptr, i - step + 1)
        opening, closing = (
            reasoning_start_token_ids_ptr,
            natural_reasoning_end_token_ids_ptr,
        )
        opened, closed = cached_last_start_ptr[row], cached_last_end_ptr[row]
        opened = _last(
            text, committed - START_LEN + 1, length, opening, START_LEN, opened
        )
        first = committed - NATURAL_END_LEN + 1
        closed = _last(text, first, length, closing, NATURAL_END_LEN, closed)
        if opened <= closed or length - opened - START_LEN < budget:
            continue
        ending, written = reasoning_end_token_ids_ptr, min(END_LEN - 1, length)
        while not _matches(text, length - written, ending, written):
            written -= 1
        logits_ptr[i * logits_stride + ending[written]] = 1e9
