"""The round's own kernels. `executor/buffers.py` describes their parameters."""

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, address_of, at
from vllm_plugin_zero.executor.buffers import (
    ACCEPTED,
    COUNT,
    DONE,
    DRAFTED,
    HEADER,
    LOG_WIDTH,
    POSITION,
    PROPOSED,
    ROUNDS,
)
from vllm_plugin_zero.executor.queries import MAX_STOPS
from vllm_plugin_zero.stop_sequences import MAX_SEQUENCE_LEN


@kernel
def prepare(
    start: int,
    stop: int,
    members: Pointer,
    done: Pointer,
    num_computed: Pointer,
    last_sampled: Pointer,
    draft_tokens: Pointer,
    draft_stride: int,
    rows: Pointer,
    live_rows: Pointer,
    token_rows: Pointer,
    candidates: Pointer,
    input_ids: Pointer,
    positions: Pointer,
    is_padding: Pointer,
    seq_lens: Pointer,
    query_start_loc: Pointer,
    width: int,
) -> None:
    query_start_loc[0] = 0
    for i in range(start, stop):
        row = max(members[i], 0)
        live = members[i] >= 0 and done[row] == 0
        first = num_computed[row] if live else 0
        rows[i], live_rows[i] = row, row if live else -1
        seq_lens[i], query_start_loc[i + 1] = first + width, (i + 1) * width
        for j in range(width):
            token = 0
            if live:
                drafts = at(draft_tokens, row * draft_stride)
                token = drafts[j - 1] if j else last_sampled[row]
            slot = i * width + j
            candidates[slot], input_ids[slot] = token, max(token, 0)
            positions[slot], token_rows[slot] = first + j, row
            is_padding[slot] = not live


@inlined
def _ends_in_stop(stops: Pointer, last: Pointer, output_len: int) -> bool:
    """Whether the output, whose final token is at `last`, ends with a stop."""
    for index in range(MAX_STOPS):
        entry = at(stops, index * MAX_SEQUENCE_LEN)
        if entry[0] < 0:
            break
        back = 0
        while back < min(MAX_SEQUENCE_LEN, output_len) and entry[back] == last[-back]:
            back += 1
        if back == MAX_SEQUENCE_LEN or entry[back] < 0:
            return True
    return False


@kernel
def commit(
    start: int,
    stop: int,
    live_rows: Pointer,
    accepted: Pointer,
    accepted_stride: int,
    accepted_lens: Pointer,
    num_rejected: Pointer,
    candidates: Pointer,
    proposal_lens: Pointer,
    stops: Pointer,
    prompt_len: Pointer,
    min_length: Pointer,
    length_limit: Pointer,
    done: Pointer,
    num_computed: Pointer,
    total_len: Pointer,
    last_sampled: Pointer,
    token_ids: Pointer,
    token_stride: int,
    token_counts: Pointer,
    vocab_size: int,
    results: Pointer,
    result_stride: int,
    log_column: int,
    width: int,
) -> None:
    for i in range(start, stop):
        num_rejected[i] = width - accepted_lens[i]
        row = live_rows[i]
        if row < 0:
            continue
        history, result = (
            at(token_ids, row * token_stride),
            at(results, i * result_stride),
        )
        row_stops = at(stops, row * MAX_STOPS * MAX_SEQUENCE_LEN)
        length, kept, finished = total_len[row], 0, False
        while kept < accepted_lens[i] and not finished:
            token = accepted[i * accepted_stride + kept]
            history[length] = result[HEADER + result[COUNT] + kept] = token
            last_sampled[row] = token
            token_counts[row * vocab_size + token] += 1
            length, kept = length + 1, kept + 1
            finished = length >= length_limit[row]
            if length > min_length[row]:
                last = at(history, length - 1)
                finished |= _ends_in_stop(row_stops, last, length - prompt_len[row])
        total_len[row], done[row] = length, finished
        num_computed[row] += kept

        log = at(result, log_column + result[ROUNDS] * LOG_WIDTH)
        log[ACCEPTED], log[DRAFTED] = accepted_lens[i] - 1, 0
        log[PROPOSED] = min(proposal_lens[row], width - 1)
        for j in range(1, width):
            log[DRAFTED] += candidates[i * width + j] >= 0
        result[COUNT] += kept
        result[ROUNDS] += 1
        result[POSITION], result[DONE] = length, finished


@kernel
def any_unfinished(
    start: int, stop: int, answer: Pointer, rows: Pointer, done: Pointer
) -> None:
    answer[0] = 0
    for i in range(start, stop):
        if rows[i] >= 0 and not done[rows[i]]:
            answer[0] = 1


@kernel
def publish(
    start: int,
    stop: int,
    live_rows: Pointer,
    drafts: Pointer,
    lens: Pointer,
    draft_tokens: Pointer,
    proposal_lens: Pointer,
    proposed: int,
    num_drafts: int,
) -> None:
    for i in range(start, stop):
        row = live_rows[i]
        if row < 0:
            continue
        for j in range(num_drafts):
            draft = drafts[i * num_drafts + j] if j < proposed else -1
            draft_tokens[row * num_drafts + j] = draft
        proposal_lens[row] = min(lens[i], proposed) if address_of(lens) else proposed


@kernel
def measure_ngram(
    start: int,
    stop: int,
    live_rows: Pointer,
    scores: Pointer,
    total_len: Pointer,
    lens: Pointer,
    num_scores: int,
    radix: int,
) -> None:
    for i in range(start, stop):
        best = 0
        for j in range(num_scores):
            best = max(best, scores[i * num_scores + j])
        lens[i] = 0
        if best > 0 and live_rows[i] >= 0:
            length, position = divmod(best - 1, radix)
            lens[i] = total_len[live_rows[i]] - position - length


@kernel
def keep_logprobs(
    start: int,
    stop: int,
    live_rows: Pointer,
    accepted_lens: Pointer,
    token_ids: Pointer,
    values: Pointer,
    ranks: Pointer,
    results: Pointer,
    result_stride: int,
    kept_words: Pointer,
    kept_floats: Pointer,
    kept_stride: int,
    columns: int,
    width: int,
) -> None:
    for i in range(start, stop):
        for j in range(accepted_lens[i] if live_rows[i] >= 0 else 0):
            source, token = i * width + j, results[i * result_stride + COUNT] + j
            entry = i * kept_stride + token * (2 * columns + 1)
            for column in range(columns):
                kept_words[entry + column] = token_ids[source * columns + column]
                kept_floats[entry + columns + column] = values[source * columns + column]
            kept_words[entry + 2 * columns] = ranks[source]
