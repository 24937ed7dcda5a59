"""Triton kernels for `stages/core/recurrent_state.py`."""

import triton
import triton.language as tl
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from vllm_plugin_zero.cuda.stage_kernels import one_warp

_NULL = tl.constexpr(NULL_BLOCK_ID)


@one_warp(lanes="states")
@triton.jit
def find_states(
    live_rows: tl.tensor,
    seq_lens: tl.tensor,
    table: tl.tensor,
    stride: tl.constexpr,
    block_size: tl.constexpr,
    accepted_by_row: tl.tensor,
    blocks: tl.tensor,
    accepted: tl.tensor,
    states: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, j = tl.program_id(0), tl.arange(0, BLOCK)
    row, column = tl.load(live_rows + i), (tl.load(seq_lens + i) - 1) // block_size
    wanted = (row >= 0) & (j < states)
    ids = tl.load(table + i * stride + column + j, mask=wanted, other=_NULL)
    tl.store(blocks + i * states + j, ids, mask=j < states)
    tl.store(accepted + i, tl.load(accepted_by_row + row, mask=row >= 0, other=1))
