"""The round's own kernels. `executor/buffers.py` describes their parameters.

Each program is one warp and one row, so that its loads precede its stores.
"""

import triton
import triton.language as tl

from vllm_plugin_zero.executor import buffers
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
_LOG_WIDTH = tl.constexpr(buffers.LOG_WIDTH)
_STOPS = tl.constexpr(MAX_STOPS)
_STOP_LEN = tl.constexpr(MAX_SEQUENCE_LEN)


@triton.jit
def _prepare_kernel(
    members: tl.tensor,
    done: tl.tensor,
    num_computed: tl.tensor,
    last_sampled: tl.tensor,
    draft_tokens: tl.tensor,
    draft_stride: tl.constexpr,
    rows: tl.tensor,
    live_rows: tl.tensor,
    token_rows: tl.tensor,
    candidates: tl.tensor,
    input_ids: tl.tensor,
    positions: tl.tensor,
    is_padding: tl.tensor,
    seq_lens: tl.tensor,
    query_start_loc: tl.tensor,
    width: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    member = tl.load(members + i)
    row = tl.maximum(member, 0)
    live = (member >= 0) & (tl.load(done + row) == 0)
    first = tl.load(num_computed + row, mask=live, other=0)
    tl.store(rows + i, row)
    tl.store(live_rows + i, tl.where(live, row, -1))
    tl.store(seq_lens + i, first + width)
    tl.store(query_start_loc, 0, mask=i == 0)
    tl.store(query_start_loc + i + 1, (i + 1) * width)

    j = tl.arange(0, BLOCK)
    scored, slots = j < width, i * width + j
    tokens = tl.where(j == 0, tl.load(last_sampled + row, mask=live, other=0), 0)
    if width > 1:
        drafts = draft_tokens + row * draft_stride + j - 1
        tokens += tl.load(drafts, mask=live & scored & (j > 0), other=0)
    tl.store(candidates + slots, tokens, mask=scored)
    tl.store(input_ids + slots, tl.maximum(tokens, 0), mask=scored)
    tl.store(positions + slots, first + j, mask=scored)
    tl.store(token_rows + slots, row, mask=scored)
    tl.store(is_padding + slots, ~live, mask=scored)


@triton.jit
def _commit_kernel(
    live_rows: tl.tensor,
    accepted: tl.tensor,
    accepted_stride: tl.constexpr,
    accepted_lens: tl.tensor,
    num_rejected: tl.tensor,
    candidates: tl.tensor,
    proposal_lens: tl.tensor,
    stops: tl.tensor,
    prompt_len: tl.tensor,
    min_length: tl.tensor,
    length_limit: tl.tensor,
    done: tl.tensor,
    num_computed: tl.tensor,
    total_len: tl.tensor,
    last_sampled: tl.tensor,
    token_ids: tl.tensor,
    token_stride: tl.constexpr,
    token_counts: tl.tensor,
    vocab_size: tl.constexpr,
    results: tl.tensor,
    result_stride: tl.constexpr,
    log_column: tl.constexpr,
    width: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    count = tl.load(accepted_lens + i)
    tl.store(num_rejected + i, width - count)
    row = tl.load(live_rows + i)
    if row < 0:
        return
    tokens, history = accepted + i * accepted_stride, token_ids + row * token_stride
    length, limit = tl.load(total_len + row), tl.load(length_limit + row)
    output_start, shortest = tl.load(prompt_len + row), tl.load(min_length + row)

    back = tl.arange(0, _STOP_LEN)
    entries = (row * _STOPS + tl.arange(0, _STOPS)) * _STOP_LEN
    table = tl.load(stops + entries[:, None] + back[None, :])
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
            matches = in_use & (tl.sum(differs.to(tl.int32), axis=1) == 0)
            stopped = tl.max(matches.to(tl.int32), axis=0) > 0
            stopped &= length + step >= shortest
            finished = (stopped | (length + step + 1 >= limit)).to(tl.int32)
            kept = tl.where(finished != 0, step + 1, kept)

    result = results + i * result_stride
    delivered, rounds = tl.load(result + _COUNT), tl.load(result + _ROUNDS)
    j = tl.arange(0, BLOCK)
    appended = tl.load(tokens + j, mask=j < kept)
    tl.store(history + length + j, appended, mask=j < kept)
    tl.store(result + _HEADER + delivered + j, appended, mask=j < kept)
    tl.atomic_add(token_counts + row * vocab_size + appended, 1, mask=j < kept)
    tl.store(last_sampled + row, tl.load(tokens + kept - 1))
    tl.store(total_len + row, length + kept)
    tl.store(num_computed + row, tl.load(num_computed + row) + kept)
    tl.store(done + row, finished)

    drafts = tl.load(candidates + i * width + j, mask=(j > 0) & (j < width), other=-1)
    log = result + log_column + rounds * _LOG_WIDTH
    tl.store(log + _ACCEPTED, count - 1)
    tl.store(log + _DRAFTED, tl.sum((drafts >= 0).to(tl.int32), axis=0))
    tl.store(log + _PROPOSED, tl.minimum(tl.load(proposal_lens + row), width - 1))
    tl.store(result + _COUNT, delivered + kept)
    tl.store(result + _ROUNDS, rounds + 1)
    tl.store(result + _POSITION, length + kept)
    tl.store(result + _DONE, finished)


@triton.jit(do_not_specialize=["proposed"])
def _publish_kernel(
    live_rows: tl.tensor,
    drafts: tl.tensor,
    lens: tl.tensor,
    draft_tokens: tl.tensor,
    proposal_lens: tl.tensor,
    proposed: tl.tensor,
    num_drafts: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i = tl.program_id(0)
    row = tl.load(live_rows + i)
    if row < 0:
        return
    j = tl.arange(0, BLOCK)
    tokens = tl.load(drafts + i * num_drafts + j, mask=j < proposed, other=-1)
    tl.store(draft_tokens + row * num_drafts + j, tokens, mask=j < num_drafts)
    if lens is None:
        tl.store(proposal_lens + row, proposed)
    else:
        tl.store(proposal_lens + row, tl.minimum(tl.load(lens + i), proposed))


@triton.jit
def _measure_ngram_kernel(
    live_rows: tl.tensor,
    scores: tl.tensor,
    total_len: tl.tensor,
    lens: tl.tensor,
    num_scores: tl.constexpr,
    radix: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, j = tl.program_id(0), tl.arange(0, BLOCK)
    row = tl.load(live_rows + i)
    best = tl.max(tl.load(scores + i * num_scores + j, mask=j < num_scores, other=0))
    matched = (best > 0) & (row >= 0)
    end = (best - 1) // radix + (best - 1) % radix
    following = tl.load(total_len + row, mask=matched, other=0) - end
    tl.store(lens + i, tl.where(matched, following, 0))


@triton.jit
def _keep_logprobs_kernel(
    live_rows: tl.tensor,
    accepted_lens: tl.tensor,
    token_ids: tl.tensor,
    values: tl.tensor,
    ranks: tl.tensor,
    results: tl.tensor,
    result_stride: tl.constexpr,
    kept_words: tl.tensor,
    kept_floats: tl.tensor,
    kept_stride: tl.constexpr,
    columns: tl.constexpr,
    width: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    i, column = tl.program_id(0), tl.arange(0, BLOCK)
    count = tl.where(tl.load(live_rows + i) >= 0, tl.load(accepted_lens + i), 0)
    delivered = tl.load(results + i * result_stride + _COUNT)
    for j in range(width):
        source, used = i * width + j, (j < count) & (column < columns)
        entry = i * kept_stride + (delivered + j) * (2 * columns + 1)
        ids = tl.load(token_ids + source * columns + column, mask=used)
        scores = tl.load(values + source * columns + column, mask=used)
        tl.store(kept_words + entry + column, ids, mask=used)
        tl.store(kept_floats + entry + columns + column, scores, mask=used)
        tl.store(
            kept_words + entry + 2 * columns, tl.load(ranks + source), mask=j < count
        )


def prepare(rows: int, args: buffers.PrepareArgs) -> None:
    block = triton.next_power_of_2(args.width)
    _prepare_kernel[(rows,)](*args, BLOCK=block, num_warps=1)


def commit(rows: int, args: buffers.CommitArgs) -> None:
    block = triton.next_power_of_2(args.width)
    _commit_kernel[(rows,)](*args, BLOCK=block, num_warps=1)


def publish(rows: int, args: buffers.PublishArgs) -> None:
    block = triton.next_power_of_2(args.num_drafts)
    _publish_kernel[(rows,)](*args, BLOCK=block, num_warps=1)


def measure_ngram(rows: int, args: buffers.NgramArgs) -> None:
    block = triton.next_power_of_2(args.num_scores)
    _measure_ngram_kernel[(rows,)](*args, BLOCK=block, num_warps=1)


def keep_logprobs(rows: int, args: buffers.LogprobArgs) -> None:
    block = triton.next_power_of_2(args.columns)
    _keep_logprobs_kernel[(rows,)](*args, BLOCK=block, num_warps=1)
