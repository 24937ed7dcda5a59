"""Random arguments for the stages' kernels, with padding and finished requests."""

from importlib import import_module
from inspect import isfunction

import torch

from vllm_plugin_zero.cpu.stage_kernels.text_drafts import share as share_on_cpu
from vllm_plugin_zero.executor import buffers
from vllm_plugin_zero.executor.queries import QueryInfo, stop_table
from vllm_plugin_zero.executor.stage import RoundShape
from vllm_plugin_zero.stages.drafters.text import REACH, Shared, Text
from vllm_plugin_zero.stages.grammar.stage import RECENT
from vllm_plugin_zero.stages.options.logprobs import ENTRY, MOST_NAMED, LogprobBuffers

ROWS, BATCH, LENGTH, VOCAB = 12, 9, 48, 4  # Few tokens, so that stops do match.
LARGE_VOCAB = 4200  # More than one block, and no multiple of 32.


def ints(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, dtype=dtype)


def longs(low, high, *shape):
    return ints(low, high, *shape, dtype=torch.int64)


def rows_with_gaps():
    rows = torch.randperm(ROWS)[:BATCH]
    rows[1::4] = -1
    return rows


def shape(width):
    return RoundShape(BATCH, width - 1)


def batch(width):
    return buffers.Batch(
        members=rows_with_gaps(),
        rows=longs(0, 9, BATCH),
        live_rows=rows_with_gaps(),
        token_rows=longs(0, 9, BATCH * width),
        token_steps=ints(0, 9, BATCH * width),
        candidates=ints(-1, 3, BATCH * width),
        num_rejected=ints(0, 9, BATCH),
    )


def requests(drafts):
    total_len = ints(20, 38, ROWS)
    return buffers.RequestTensors(
        num_computed=total_len - 1,
        total_len=total_len,
        last_sampled=longs(1, 99, ROWS, 1),
        token_ids=ints(0, VOCAB, ROWS, LENGTH),
        draft_tokens=longs(-1, 5, ROWS, drafts),
        token_counts=ints(0, 9, ROWS, VOCAB),
        max_model_len=LENGTH,
        num_drafts=drafts,
        vocab_size=VOCAB,
    )


def verdict(width, vocab=VOCAB):
    tokens = longs(0, vocab, BATCH, width + 1)
    return buffers.Verdict(tokens, width + 1, ints(1, width + 1, BATCH))


def results(width):
    results = buffers.Results.allocate(BATCH, 3, 3 * width, "cpu")
    results.data[:, [buffers.COUNT, buffers.ROUNDS]] = ints(0, 3, BATCH, 1)
    return results


def logits(width):
    """With ties, and with one token that is nearly the only one left."""
    values = torch.randn(BATCH * width, LARGE_VOCAB).bfloat16()
    values[0, 3:] = -torch.inf
    return buffers.Logits.of(values)


def prepare(width):
    tokens = BATCH * width
    inputs = buffers.ModelInputs(
        input_ids=ints(0, 9, tokens),
        positions=longs(0, 9, tokens),
        is_padding=ints(0, 2, tokens).bool(),
        seq_lens=ints(0, 9, BATCH),
        query_start_loc=ints(1, 9, BATCH + 1),
    )
    return batch(width), requests(width + 1), ints(0, 2, ROWS), inputs, width


def commit(width):
    members, state, accepted = batch(width), requests(width), verdict(width)
    tables, first = [], members.live_rows[0]
    for row in range(ROWS):
        sequences = [ints(0, VOCAB, int(n)).tolist() for n in ints(2, 5, row % 4)]
        if row == first:  # The longest sequence allowed, and a full table.
            tail = state.token_ids[row, : state.total_len[row]][-15:].tolist()
            sequences = [[VOCAB]] * 15 + [[*tail, int(accepted.token_ids[0, 0])]]
        stop_ids = [VOCAB] * 15 + [0] if row % 3 == 0 else []
        query = QueryInfo("", row, 0, 0, stop_ids, sequences)
        tables.append(torch.from_numpy(stop_table(query)))
    prompt_len = state.total_len - ints(1, 4, ROWS)
    prompt_len[first] = 1
    limits = buffers.Limits(
        stops=torch.stack(tables),
        prompt_len=prompt_len,
        min_length=prompt_len + ints(0, 5, ROWS),
        length_limit=state.total_len + ints(1, 8, ROWS),
        done=torch.zeros(ROWS, dtype=torch.int32),
    )
    proposed = ints(0, width + 2, ROWS), ints(0, 17, ROWS)
    return members, accepted, *proposed, state, limits, results(width), width


def publish(width):
    lens = ints(0, 2 * width, BATCH) if width % 2 else None
    drafts, count = longs(0, 99, BATCH, width), int(ints(0, width + 1))
    return rows_with_gaps(), drafts, lens, count, requests(width), ints(0, 9, ROWS)


def void_finished(width):
    return rows_with_gaps(), longs(0, 99, BATCH * width), width


def find_states(width):
    table, blocks = ints(1, 99, BATCH, 4 + width), ints(1, 9, BATCH, width)
    inputs = rows_with_gaps(), ints(1, 33, BATCH), table, table.stride(0), 8
    return *inputs, ints(1, 5, ROWS), blocks, ints(0, 9, BATCH), width


def measure_ngram(width):
    scores, total_len = longs(-200, 200, BATCH, width).clamp(min=0), ints(50, 60, ROWS)
    lens, matches = ints(0, 9, BATCH), ints(0, 9, ROWS)
    return rows_with_gaps(), scores, total_len, lens, matches, width, LENGTH + 1


def texts(width):
    """One width shares answers, and in another the text is longer than the search."""
    state, searched = requests(7), 32 if width == 1 else 64
    state.token_ids[::3, 11] = VOCAB  # An image's placeholder.
    state.total_len[:2] = ints(1, 9, 2)
    known = (state.total_len - ints(0, 9, ROWS)).clamp(min=0) * ints(0, 2, ROWS)
    copy = ints(0, VOCAB, ROWS, searched)
    for row, length in enumerate(known.tolist()):
        places = torch.arange(max(length - searched, 0), length)
        copy[row, places % searched] = state.token_ids[row, places]
    text = Text(known, copy, searched, ints(0, 9, ROWS), ints(0, 9, ROWS))
    slots = 4096 * (width == 5)
    factors = longs(0, 2**62, REACH) * 2 + 1
    shared = Shared(longs(0, 9, slots or 1), slots, longs(0, 2, ROWS) << 60, factors)
    return rows_with_gaps(), state, text, shared


def propose(width):
    rows, state, text, shared = texts(width)
    if shared.slots:
        unknown = text._replace(known=0 * text.known)
        others = state._replace(token_ids=state.token_ids.roll(1, 0))
        share_on_cpu[BATCH](rows, others, unknown, shared, ints(1, 9, ROWS), False)
    return rows, state, text, shared


def share(width):
    return *texts(5), ints(1, 30, ROWS), width == 1


def count_accepted(width):
    drawn = buffers.Verdict(longs(0, 2, BATCH, width + 1), width + 1, ints(8, 9, BATCH))
    return ints(-1, 2, BATCH * (width + 1)), drawn


def keep_logprobs(width):
    words = ints(0, 9, BATCH, 3 * width, ENTRY)
    alternatives = torch.tensor([-1, 0, 0, 1, 20], dtype=torch.int32)[longs(0, 5, ROWS)]
    kept = LogprobBuffers(
        alternatives=alternatives,
        num_named=ints(0, 3, ROWS) * (MOST_NAMED // 2) * (alternatives == 0),
        named=ints(0, LARGE_VOCAB, ROWS, MOST_NAMED),
        words=words,
        floats=torch.randn(words.shape),
        most_tokens=3 * width,
        normalise=int(width != 2),
    )
    chosen = verdict(width, LARGE_VOCAB)
    return shape(width), batch(width), logits(width), chosen, results(width), kept


def mask_logits(width):
    masks = ints(-(2**31), 2**31, 5, (LARGE_VOCAB + 31) // 32)
    masks[:, 1], masks[:, 2], masks[0, -1] = 0, -1, 0
    return logits(width), ints(-1, 5, BATCH * width), masks


def report_progress(width):
    progress = ints(0, 9, BATCH, RECENT + width)
    return torch.randperm(ROWS)[:BATCH], requests(width - 1), progress


# By module and function.
KERNELS = {
    (module, make.__name__): make
    for module, makers in {
        "prepare": [prepare],
        "commit": [commit],
        "drafter": [publish, void_finished, measure_ngram],
        "recurrent_state": [find_states],
        "text_drafts": [propose, share, count_accepted],
        "logprobs": [keep_logprobs],
        "grammar": [mask_logits, report_progress],
    }.items()
    for make in makers
}
WIDTHS = [1, 2, 5]


def launcher(device, module, name, width):
    kernels = import_module(f"vllm_plugin_zero.{device}.stage_kernels.{module}")
    kernel = getattr(kernels, name)
    return kernel if isfunction(kernel) else kernel[(BATCH,)]
