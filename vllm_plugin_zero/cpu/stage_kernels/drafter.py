"""Numba kernels for `stages/drafters`."""

import torch

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, address_of
from vllm_plugin_zero.executor.buffers import RequestTensors


def publish(
    rows: torch.Tensor,
    drafts: torch.Tensor,
    lens: torch.Tensor | None,
    count: int,
    requests: RequestTensors,
    proposal_lens: torch.Tensor,
) -> None:
    _publish[len(rows)](rows, drafts, lens, count, requests, proposal_lens)


@kernel
def _publish(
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


def void_finished(
    live_rows: torch.Tensor,
    context_slots: torch.Tensor,
    width: int,
    query_slots: torch.Tensor,
    queries: int,
    sample_rows: torch.Tensor,
    drafts: int,
) -> None:
    for values, count in (
        (context_slots, width),
        (query_slots, queries),
        (sample_rows, drafts),
    ):
        _void[len(live_rows)](live_rows, values, count)


@kernel
def _void(start: int, stop: int, live_rows: Pointer, values: Pointer, count: int) -> None:
    for i in range(start, stop):
        for j in range(count if live_rows[i] < 0 else 0):
            values[i * count + j] = -1
