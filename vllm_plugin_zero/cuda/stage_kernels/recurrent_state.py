"""Triton kernels for `stages/recurrent_state.py`."""

import torch
import triton
import triton.language as tl
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

_NULL = tl.constexpr(NULL_BLOCK_ID)


def find_states(
    live_rows: torch.Tensor,
    seq_lens: torch.Tensor,
    table: torch.Tensor,
    block_size: int,
    blocks: torch.Tensor,
) -> None:
    _find_states[(len(live_rows),)](
        live_rows, seq_lens, table, table.stride(0), block_size, blocks, num_warps=1
    )


@triton.jit
def _find_states(
    live_rows: tl.tensor,
    seq_lens: tl.tensor,
    table: tl.tensor,
    stride: tl.constexpr,
    block_size: tl.constexpr,
    blocks: tl.tensor,
) -> None:
    i = tl.program_id(0)
    column, live = (tl.load(seq_lens + i) - 1) // block_size, tl.load(live_rows + i) >= 0
    tl.store(blocks + i, tl.load(table + i * stride + column, mask=live, other=_NULL))
