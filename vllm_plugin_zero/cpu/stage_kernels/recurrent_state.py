"""Numba kernels for `stages/recurrent_state.py`."""

import torch
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer


def find_states(
    live_rows: torch.Tensor,
    seq_lens: torch.Tensor,
    table: torch.Tensor,
    block_size: int,
    blocks: torch.Tensor,
) -> None:
    _find_states[len(live_rows)](
        live_rows, seq_lens, table, table.stride(0), block_size, blocks
    )


@kernel
def _find_states(
    start: int,
    stop: int,
    live_rows: Pointer,
    seq_lens: Pointer,
    table: Pointer,
    stride: int,
    block_size: int,
    blocks: Pointer,
) -> None:
    for i in range(start, stop):
        column = (seq_lens[i] - 1) // block_size
        blocks[i] = table[i * stride + column] if live_rows[i] >= 0 else NULL_BLOCK_ID
