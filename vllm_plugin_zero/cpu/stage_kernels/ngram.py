"""Numba kernels for `stages/drafters/history.py`."""

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer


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
