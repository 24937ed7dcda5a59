"""Triton kernels for `stages/core/commit.py`."""

import triton
import triton.language as tl

from vllm_plugin_zero.cuda.stage_kernels import one_warp
from vllm_plugin_zero.executor import buffers
from vllm_plugin_zero.executor.buffers import (
    Batch,
    Limits,
    RequestTensors,
    Results,
    Verdict,
)
from vllm_plugin_zero.executor.queries import MAX_STOPS
from vllm_plugin_zero.stop_sequences import MAX_SEQUENCE_LEN

_COUNT = tl.constexpr(buffers.COUNT)
_ROUNDS = tl.constexpr(buffers.ROUNDS)
_POSITION = tl.constexpr(buffers.POSITION)
_DONE = tl.constexpr(buffers.DONE)
_HEADER = tl.constexpr(buffers.HEADER)
_ACCEPTED = tl.constexpr(buffers.ACCEPTED)
_DRAFTED = tl.constexpr(buffers.DRAFTED)
_PROPOSED = tl.constexpr(buffers.PROPOSED)
_MATCHED = tl.constexpr(buffers.MATCHED)
_LOG_WIDTH = tl.constexpr(buffers.LOG_WIDTH)
_STOPS = tl.constexpr(MAX_STOPS)
_STOP_LEN = tl.constexpr(MAX_SEQUENCE_LEN)


@one_warp(lanes="width")
@triton.jit
def commit(
    batch: Batch,
    verdict: Verdict,
    proposal_lens: tl.tensor,
    matches: tl.tensor,
    requests: RequestTensors,
    limits: Limits,
    results: Results,
    width: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    count = tl.load(verdict.lens + i)
    row = tl.load(batch.live_rows + i)
    tl.store(batch.num_rejected + i, tl.where(row < 0, 0, width - count))
    if row < 0:
        return
    tokens = verdict.token_ids + i * verdict.stride
    history = requests.token_ids + row * requests.max_model_len
    length = tl.load(requests.total_len + row)
    limit = tl.load(limits.length_limit + row)
    output_start = tl.load(limits.prompt_len + row)
    shortest = tl.load(limits.min_length + row)

    back = tl.arange(0, _STOP_LEN)
    entries = (row * _STOPS + tl.arange(0, _STOPS)) * _STOP_LEN
    table = tl.load(limits.stops + entries[:, None] + back[None, :])
    in_use = tl.max(table, axis=1) >= 0
    # The history may be host memory, so read no more of it than some stop needs.
    needed = tl.max(table, axis=0) >= 0

    kept, finished = count, tl.zeros((), tl.int32)
    for step in range(width):
        if (step < count) & (finished == 0):
            position = length + step - back
            is_old = needed & (back > step) & (position >= output_start)
            old = tl.load(history + position, mask=is_old, other=-1)
            new = tl.load(tokens + step - back, mask=back <= step, other=-1)
            window = tl.maximum(old, new.to(tl.int32))
            differs = (table >= 0) & (table != window[None, :])
            hits = in_use & (tl.sum(differs.to(tl.int32), axis=1) == 0)
            stopped = tl.max(hits.to(tl.int32), axis=0) > 0
            stopped &= length + step >= shortest
            finished = (stopped | (length + step + 1 >= limit)).to(tl.int32)
            kept = tl.where(finished != 0, step + 1, kept)

    result = results.data + i * results.stride
    delivered, rounds = tl.load(result + _COUNT), tl.load(result + _ROUNDS)
    j = tl.arange(0, BLOCK)
    appended = tl.load(tokens + j, mask=j < kept)
    tl.store(history + length + j, appended, mask=j < kept)
    tl.store(result + _HEADER + delivered + j, appended, mask=j < kept)
    tl.atomic_add(
        requests.token_counts + row * requests.vocab_size + appended, 1, mask=j < kept
    )
    tl.store(requests.last_sampled + row, tl.load(tokens + kept - 1))
    tl.store(requests.total_len + row, length + kept)
    tl.store(requests.num_computed + row, tl.load(requests.num_computed + row) + kept)
    tl.store(limits.done + row, finished)
    if width > 1:
        tl.debug_barrier()  # Each thread has read the count by now.
        tl.store(verdict.lens + i, kept)

    drafts = tl.load(
        batch.candidates + i * width + j, mask=(j > 0) & (j < width), other=-1
    )
    log = result + results.log_column + rounds * _LOG_WIDTH
    tl.store(log + _ACCEPTED, count - 1)
    tl.store(log + _DRAFTED, tl.sum((drafts >= 0).to(tl.int32), axis=0))
    tl.store(log + _PROPOSED, tl.minimum(tl.load(proposal_lens + row), width - 1))
    tl.store(log + _MATCHED, tl.load(matches + row))
    tl.store(result + _COUNT, delivered + kept)
    tl.store(result + _ROUNDS, rounds + 1)
    tl.store(result + _POSITION, length + kept)
    tl.store(result + _DONE, finished)
