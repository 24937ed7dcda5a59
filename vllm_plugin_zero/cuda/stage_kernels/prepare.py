"""Triton kernels for `stages/core/forward.py`."""

import triton
import triton.language as tl

from vllm_plugin_zero.cuda.stage_kernels import one_warp
from vllm_plugin_zero.executor.buffers import Batch, ModelInputs, RequestTensors


@one_warp(lanes="width")
@triton.jit
def prepare(
    batch: Batch,
    requests: RequestTensors,
    done: tl.tensor,
    inputs: ModelInputs,
    width: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    member = tl.load(batch.members + i)
    row = tl.maximum(member, 0)
    live = (member >= 0) & (tl.load(done + row) == 0)
    first = tl.load(requests.num_computed + row, mask=live, other=0)
    tl.store(batch.rows + i, row)
    tl.store(batch.live_rows + i, tl.where(live, row, -1))
    tl.store(inputs.seq_lens + i, first + width)
    tl.store(inputs.query_start_loc, 0, mask=i == 0)
    tl.store(inputs.query_start_loc + i + 1, (i + 1) * width)

    j = tl.arange(0, BLOCK)
    scored, places = j < width, i * width + j
    last = tl.load(requests.last_sampled + row, mask=live, other=0)
    tokens = tl.where(j == 0, last, 0)
    if width > 1:
        drafts = requests.draft_tokens + row * requests.num_drafts + j - 1
        tokens += tl.load(drafts, mask=live & scored & (j > 0), other=0)
    tl.store(batch.candidates + places, tokens, mask=scored)
    tl.store(batch.token_rows + places, row, mask=scored)
    tl.store(batch.token_steps + places, j, mask=scored)
    tl.store(inputs.input_ids + places, tl.maximum(tokens, 0), mask=scored)
    tl.store(inputs.positions + places, first + j, mask=scored)
    tl.store(inputs.is_padding + places, ~live, mask=scored)
