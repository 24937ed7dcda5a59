"""Triton kernels for `stages/options/logprobs.py`."""

import torch
import triton
import triton.language as tl

from vllm_plugin_zero.executor import buffers
from vllm_plugin_zero.executor.buffers import Batch, Logits, Results, Verdict
from vllm_plugin_zero.executor.shapes import RoundShape
from vllm_plugin_zero.stages.options.logprobs import NamedTokens

_COUNT = tl.constexpr(buffers.COUNT)


def keep_named(
    shape: RoundShape,
    batch: Batch,
    logits: Logits,
    normalisers: torch.Tensor,
    verdict: Verdict,
    results: Results,
    named: NamedTokens,
) -> None:
    groups = batch.live_rows, logits, normalisers, verdict.lens, results, named
    _keep_named[(shape.tokens,)](
        *groups, shape.width, triton.next_power_of_2(named.most_ids)
    )


@triton.jit
def _keep_named(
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
