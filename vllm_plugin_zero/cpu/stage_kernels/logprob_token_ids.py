"""Numba kernels for `stages/options/logprobs.py`."""

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import Pointer, at, load
from vllm_plugin_zero.executor.buffers import COUNT, Logits, Results
from vllm_plugin_zero.stages.options.logprobs import NamedTokens


@kernel
def keep_named(
    start: int,
    stop: int,
    live_rows: Pointer,
    logits: Logits,
    normalisers: Pointer,
    accepted_lens: Pointer,
    results: Results,
    named: NamedTokens,
    width: int,
) -> None:
    for place in range(start, stop):
        i, j = divmod(place, width)
        row = live_rows[i]
        if row < 0 or j >= accepted_lens[i]:
            continue
        delivered = results.data[i * results.stride + COUNT]
        values = at(named.data, (i * named.most_tokens + delivered + j) * named.most_ids)
        for column in range(named.counts[row]):
            token = named.token_ids[row * named.most_ids + column]
            logit = load(logits.data, place * logits.stride + token)
            values[column] = logit - normalisers[2 * place] - normalisers[2 * place + 1]
