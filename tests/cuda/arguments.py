"""Random arguments for the round's kernels, with padding and finished rows."""

import torch

from vllm_plugin_zero.executor import buffers
from vllm_plugin_zero.executor.queries import Query, _stop_tables

ROWS, BATCH, LENGTH, VOCAB = 12, 9, 40, 4  # Few tokens, so that stops do match.


def ints(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype)


def longs(low, high, *shape):
    return ints(low, high, *shape, dtype=torch.int64)


def rows_with_gaps():
    rows = torch.randperm(ROWS)[:BATCH]
    rows[1::4] = -1
    return rows


def prepare(width):
    tokens = BATCH * width
    return buffers.PrepareArgs(
        members=rows_with_gaps(),
        done=ints(0, 2, ROWS),
        num_computed=ints(1, 30, ROWS),
        last_sampled=longs(1, 99, ROWS, 1),
        draft_tokens=longs(-1, 5, ROWS, width + 1),
        draft_stride=width + 1,
        rows=longs(0, 9, BATCH),
        live_rows=longs(0, 9, BATCH),
        token_rows=longs(0, 9, tokens),
        candidates=ints(0, 9, tokens),
        input_ids=ints(0, 9, tokens),
        positions=longs(0, 9, tokens),
        is_padding=ints(0, 2, tokens).bool(),
        seq_lens=ints(0, 9, BATCH),
        query_start_loc=ints(1, 9, BATCH + 1),
        width=width,
    )


def commit(width):
    total_len, history = ints(20, 30, ROWS), ints(0, VOCAB, ROWS, LENGTH)
    live_rows, accepted = rows_with_gaps(), longs(0, VOCAB, BATCH, width + 1)
    queries = []
    for row in range(ROWS):
        sequences = [ints(0, VOCAB, int(n)).tolist() for n in ints(2, 5, row % 4)]
        if row == live_rows[0]:  # The longest sequence allowed, and a full table.
            tail = history[row, : total_len[row]][-15:].tolist()
            sequences = [[VOCAB]] * 15 + [[*tail, int(accepted[0, 0])]]
        stop_ids = [VOCAB] * 15 + [0] if row % 3 == 0 else []
        queries.append(Query("", row, 0, 0, stop_ids, sequences))
    prompt_len = total_len - ints(1, 4, ROWS)
    prompt_len[live_rows[0]] = 1
    log_column = buffers.HEADER + 3 * width
    results = torch.zeros(BATCH, log_column + 3 * buffers.LOG_WIDTH, dtype=torch.int32)
    results[:, [buffers.COUNT, buffers.ROUNDS]] = ints(0, 3, BATCH, 1)
    return buffers.CommitArgs(
        live_rows=live_rows,
        accepted=accepted,
        accepted_stride=width + 1,
        accepted_lens=ints(1, width + 1, BATCH),
        num_rejected=ints(0, 9, BATCH),
        candidates=ints(-1, 3, BATCH * width),
        proposal_lens=ints(0, width + 2, ROWS),
        stops=torch.from_numpy(_stop_tables(queries)),
        prompt_len=prompt_len,
        min_length=prompt_len + ints(0, 5, ROWS),
        length_limit=total_len + ints(1, 8, ROWS),
        done=torch.zeros(ROWS, dtype=torch.int32),
        num_computed=total_len - 1,
        total_len=total_len,
        last_sampled=longs(0, 9, ROWS, 1),
        token_ids=history,
        token_stride=LENGTH,
        token_counts=ints(0, 9, ROWS, VOCAB),
        vocab_size=VOCAB,
        results=results,
        result_stride=results.stride(0),
        log_column=log_column,
        width=width,
    )


def publish(width):
    return buffers.PublishArgs(
        live_rows=rows_with_gaps(),
        drafts=longs(0, 99, BATCH, width),
        lens=ints(0, 2 * width, BATCH) if width % 2 else None,
        draft_tokens=longs(0, 99, ROWS, width),
        proposal_lens=ints(0, 9, ROWS),
        proposed=int(ints(0, width + 1)),
        num_drafts=width,
    )


def measure_ngram(width):
    return buffers.NgramArgs(
        live_rows=rows_with_gaps(),
        scores=longs(-200, 200, BATCH, width).clamp(min=0),
        total_len=ints(50, 60, ROWS),
        lens=ints(0, 9, BATCH),
        num_scores=width,
        radix=LENGTH + 1,
    )


def keep_logprobs(width):
    columns, tokens = 21, BATCH * width
    kept_words = ints(0, 9, BATCH, 3 * width, 2 * columns + 1)
    return buffers.LogprobArgs(
        live_rows=rows_with_gaps(),
        accepted_lens=ints(1, width + 1, BATCH),
        token_ids=longs(0, 99, tokens, columns),
        values=torch.randn(tokens, columns),
        ranks=longs(1, 99, tokens),
        results=ints(0, 2 * width, BATCH, 7),
        result_stride=7,
        kept_words=kept_words,
        kept_floats=torch.randn(kept_words.shape),
        kept_stride=kept_words.stride(0),
        columns=columns,
        width=width,
    )


KERNELS = {
    make.__name__: make
    for make in (prepare, commit, publish, measure_ngram, keep_logprobs)
}
WIDTHS = [1, 2, 5, 8]
