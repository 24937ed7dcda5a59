"""Numba kernels for `stages/core/recurrent_state.py`."""

from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer


@kernel
def find_states(
    start: int,
    stop: int,
    live_rows: Pointer,
    seq_lens: Pointer,
    table: Pointer,
    stride: int,
    block_size: int,
    accepted_by_row: Pointer,
    blocks: Pointer,
    accepted: Pointer,
    states: int,
) -> None:
    for i in range(start, stop):
        row, first = live_rows[i], i * stride + (seq_lens[i] - 1) // block_size
        accepted[i] = accepted_by_row[row] if row >= 0 else 1
        for j in range(states):
            blocks[i * states + j] = table[first + j] if row >= 0 else NULL_BLOCK_ID
