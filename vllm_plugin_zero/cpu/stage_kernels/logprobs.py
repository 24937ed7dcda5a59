"""Numba kernels for `stages/options/logprobs.py`."""

import math

import numpy as np

from vllm_plugin_zero.cpu.kernels.compiler import inlined
from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import (
    Pointer,
    at,
    load,
    scratch,
)
from vllm_plugin_zero.cpu.kernels.simd import add_up, exp, largest
from vllm_plugin_zero.executor.buffers import (
    COUNT,
    Batch,
    Logits,
    Results,
    Verdict,
)
from vllm_plugin_zero.executor.stage import RoundShape
from vllm_plugin_zero.stages.options.logprobs import ENTRY, MOST_NAMED, LogprobBuffers

# Logits that one vector pass summarises, so that most need no closer look.
_CHUNK = 256


def keep_logprobs(
    shape: RoundShape,
    batch: Batch,
    logits: Logits,
    verdict: Verdict,
    results: Results,
    buffers: LogprobBuffers,
) -> None:
    _keep_logprobs[shape.tokens, 8 * logits.vocab_size](
        batch, logits, verdict, results, buffers, shape.width
    )


@inlined
def _most_likely(scores: Pointer, size: int, ids: Pointer, count: int) -> None:
    """Fill `ids` in descending order of their scores. Among ties, lower ids win."""
    found, worst = 0, np.float32(-np.inf)
    for first in range(0, size, _CHUNK):
        stop = min(first + _CHUNK, size)
        if found == count and largest(at(scores, first), stop - first) <= worst:
            continue
        for token in range(first, stop):
            score = load(scores, token)
            if found < count or score > worst:
                place, found = min(found, count - 1), min(found + 1, count)
                while place and load(scores, ids[place - 1]) < score:
                    ids[place], place = ids[place - 1], place - 1
                ids[place] = token
                worst = load(scores, ids[found - 1])


@inlined
def _log_mass(scores: Pointer, size: int, peak: float, weights: Pointer) -> float:
    mass = 0.0
    for first in range(0, size, _CHUNK):
        chunk, count = at(scores, first), min(_CHUNK, size - first)
        for i in range(count):
            weights[i] = exp(load(chunk, i) - peak)
        mass += add_up(weights, count)
    return math.log(mass)


@kernel
def _keep_logprobs(
    start: int,
    stop: int,
    batch: Batch,
    logits: Logits,
    verdict: Verdict,
    results: Results,
    buffers: LogprobBuffers,
    width: int,
) -> None:
    weights, size = scratch(_CHUNK, np.float32), logits.vocab_size
    ids = scratch(ENTRY, np.int32)
    for place in range(start, stop):
        i, j = divmod(place, width)
        row = batch.live_rows[i]
        if row < 0 or buffers.alternatives[row] < 0 or j >= verdict.lens[i]:
            continue
        scores = at(logits.data, place * logits.stride)
        alternatives = min(np.int64(buffers.alternatives[row]), size)
        delivered = results.data[i * results.stride + COUNT]
        entry = (i * buffers.most_tokens + delivered + j) * ENTRY

        ids[0] = verdict.token_ids[i * verdict.stride + j]
        if alternatives:
            _most_likely(scores, size, at(ids, 1), alternatives)
        peak = log_mass = 0.0
        if buffers.normalise:
            peak = largest(scores, size)
            log_mass = _log_mass(scores, size, np.float32(peak), weights)
        for column in range(buffers.num_named[row]):
            ids[1 + column] = buffers.named[row * MOST_NAMED + column]
        for column in range(alternatives + buffers.num_named[row] + 1):
            value = load(scores, ids[column]) - peak - log_mass
            buffers.words[entry + 1 + 2 * column] = ids[column]
            buffers.floats[entry + 2 + 2 * column] = value
        chosen, rank = load(scores, ids[0]), np.int32(0)
        for token in range(size):
            rank = np.int32(rank + np.int32(load(scores, token) >= chosen))
        buffers.words[entry] = rank
