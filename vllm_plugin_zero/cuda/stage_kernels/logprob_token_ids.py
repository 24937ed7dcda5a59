"""Triton kernels for `stages/options/logprobs.py`."""

import triton
import triton.language as tl

from vllm_plugin_zero.cuda.stage_kernels import one_warp
from vllm_plugin_zero.executor import buffers
from vllm_plugin_zero.executor.buffers import Logits, Results
from vllm_plugin_zero.stages.options.logprobs import NamedTokens

_COUNT = tl.constexpr(buffers.COUNT)


@one_warp(lanes="named.most_ids")
@triton.jit
def keep_named(
    live_rows: tl.tensor,
    logits: Logits,
    normalisers: tl.tensor,
    accepted_lens: tl.tensor,
    results: Results,
    named: NamedTokens,
    width: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    i, j = place // width, place % width
    row = tl.load(live_rows + i)
    returned = (row >= 0) & (j < tl.load(accepted_lens + i))
    column = tl.arange(0, BLOCK)
    used = column < tl.load(named.counts + row, mask=returned, other=0)
    ids = tl.load(named.token_ids + row * named.most_ids + column, mask=used, other=0)
    scores = tl.load(logits.data + place * logits.stride + ids, mask=used)
    delivered = tl.load(results.data + i * results.stride + _COUNT)
    entry = (i * named.most_tokens + delivered + j) * named.most_ids
    peak = tl.load(normalisers + 2 * place)
    log_mass = tl.load(normalisers + 2 * place + 1)
    values = scores.to(tl.float32) - peak - log_mass
    tl.store(named.data + entry + column, values, mask=used)
