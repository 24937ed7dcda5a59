"""Numba kernels for `stages/drafters`."""

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, address_of
from vllm_plugin_zero.executor.buffers import RequestTensors


@kernel
def publish(
    start: int,
    stop: int,
    rows: Pointer,
    drafts: Pointer,
    lens: Pointer,
    count: int,
    requests: RequestTensors,
    proposal_lens: Pointer,
) -> None:
    most = requests.num_drafts
    for i in range(start, stop):
        row = rows[i]
        if row < 0:
            continue
        for j in range(most):
            requests.draft_tokens[row * most + j] = (
                drafts[i * most + j] if j < count else -1
            )
        proposal_lens[row] = min(lens[i], count) if address_of(lens) else count


@kernel
def void_finished(
    start: int, stop: int, live_rows: Pointer, values: Pointer, count: int
) -> None:
    for i in range(start, stop):
        for j in range(count if live_rows[i] < 0 else 0):
            values[i * count + j] = -1


@kernel
def measure_ngram(
    start: int,
    stop: int,
    rows: Pointer,
    scores: Pointer,
    total_len: Pointer,
    lens: Pointer,
    matches: Pointer,
    num_scores: int,
    radix: int,
) -> None:
    for i in range(start, stop):
        best = 0
        for j in range(num_scores):
            best = max(best, scores[i * num_scores + j])
        length, position = divmod(max(best - 1, 0), radix)
        lens[i] = 0
        if rows[i] >= 0:
            matches[rows[i]] = length
            lens[i] = total_len[rows[i]] - position - length if best else 0
