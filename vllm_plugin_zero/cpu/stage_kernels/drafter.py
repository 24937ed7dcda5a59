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
