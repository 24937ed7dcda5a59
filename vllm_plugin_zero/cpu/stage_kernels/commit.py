"""Numba kernels for `stages/core/commit.py`."""

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at
from vllm_plugin_zero.executor.buffers import (
    ACCEPTED,
    COUNT,
    DONE,
    DRAFTED,
    HEADER,
    LOG_WIDTH,
    MATCHED,
    POSITION,
    PROPOSED,
    ROUNDS,
    Batch,
    Limits,
    RequestTensors,
    Results,
    Verdict,
)
from vllm_plugin_zero.executor.queries import MAX_STOPS
from vllm_plugin_zero.stop_sequences import MAX_SEQUENCE_LEN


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
    batch: Batch,
    verdict: Verdict,
    proposal_lens: Pointer,
    matches: Pointer,
    requests: RequestTensors,
    limits: Limits,
    results: Results,
    width: int,
) -> None:
    for i in range(start, stop):
        row = batch.live_rows[i]
        batch.num_rejected[i] = 0 if row < 0 else width - verdict.lens[i]
        if row < 0:
            continue
        history = at(requests.token_ids, row * requests.max_model_len)
        result = at(results.data, i * results.stride)
        stops = at(limits.stops, row * MAX_STOPS * MAX_SEQUENCE_LEN)
        length, kept, finished = requests.total_len[row], 0, False
        while kept < verdict.lens[i] and not finished:
            token = verdict.token_ids[i * verdict.stride + kept]
            history[length] = result[HEADER + result[COUNT] + kept] = token
            requests.last_sampled[row] = token
            requests.token_counts[row * requests.vocab_size + token] += 1
            length, kept = length + 1, kept + 1
            finished = length >= limits.length_limit[row]
            if length > limits.min_length[row]:
                last = at(history, length - 1)
                finished |= _ends_in_stop(stops, last, length - limits.prompt_len[row])
        requests.total_len[row], limits.done[row] = length, finished
        requests.num_computed[row] += kept

        log = at(result, results.log_column + result[ROUNDS] * LOG_WIDTH)
        log[ACCEPTED], log[DRAFTED] = verdict.lens[i] - 1, 0
        log[PROPOSED] = min(proposal_lens[row], width - 1)
        log[MATCHED] = matches[row]
        for j in range(1, width):
            log[DRAFTED] += batch.candidates[i * width + j] >= 0
        verdict.lens[i] = kept
        result[COUNT] += kept
        result[ROUNDS] += 1
        result[POSITION], result[DONE] = length, finished
