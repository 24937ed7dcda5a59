"""Numba kernels for `stages/drafters/lookup.py`."""

import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at
from vllm_plugin_zero.cpu.kernels.repeats import longest_repeat
from vllm_plugin_zero.executor.buffers import RequestTensors


def look_up(
    rows: torch.Tensor,
    allowed: torch.Tensor,
    requests: RequestTensors,
    count: int,
    shortest: int,
    longest: int,
) -> None:
    _look_up[len(rows)](rows, allowed, requests, count, shortest, longest)


@kernel
def _look_up(
    start: int,
    stop: int,
    rows: Pointer,
    allowed: Pointer,
    requests: RequestTensors,
    count: int,
    shortest: int,
    longest: int,
) -> None:
    for i in range(start, stop):
        row = rows[i]
        if row < 0 or not allowed[row]:
            continue
        tokens = at(requests.token_ids, row * requests.max_model_len)
        total = requests.total_len[row]
        length, end = longest_repeat(tokens, total, longest)
        for j in range(count if length >= shortest else 0):
            draft = tokens[end + j % (total - end)]
            requests.draft_tokens[row * requests.num_drafts + j] = draft
