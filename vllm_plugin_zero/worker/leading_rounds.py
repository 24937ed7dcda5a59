"""Joins the results of the rounds ahead of a stock step with that step's output."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput, SamplingMaskLists

from vllm_plugin_zero.executor.burst import Burst

# For each request, the runs of its tokens: their source, its place there, their number.
Runs = list[list[tuple[int, int, int]]]


def prepend_rounds(
    members: Sequence[str], bursts: Sequence[Burst], stock: ModelRunnerOutput
) -> None:
    """`bursts` are the parts in which `members` ran, in their order.

    A request that ended in a round still got a token in the stock step. vLLM drops that
    token, as it drops all after a request's end.
    """
    results = [burst.result() for burst in bursts]
    index_of = {name: index for index, name in enumerate(stock.req_ids)}
    places, tokens = (index_of[name] for name in members), stock.sampled_token_ids
    runs = [[(len(results), place, len(own))] for place, own in enumerate(tokens)]
    for source, result in enumerate(results):
        for at, (update, place) in enumerate(zip(result.updates, places, strict=False)):
            runs[place].insert(0, (source, at, len(update.tokens)))
            tokens[place][:0] = update.tokens
    sources = *results, stock
    if any(result.logprobs is not None for result in results):
        stock.logprobs = _logprobs([each.logprobs for each in sources], runs)
    if stock.sampling_masks is not None:
        masks, starts = _slices([each.sampling_masks for each in sources], runs)
        sizes = [[len(m[0])] if m.offsets is None else np.diff(m.offsets) for m in masks]
        ids = np.concatenate([mask.token_ids for mask in masks])
        offsets = np.concatenate([[0], *sizes]).cumsum()
        stock.sampling_masks = SamplingMaskLists(ids, offsets, starts)


def _slices(tables: Sequence[Any], runs: Runs) -> tuple[list[Any], list[int]]:
    """Each run's rows from its source's table, and where each request's rows begin."""
    slices, starts = [], [0]
    for own in runs:
        kept = [(tables[source], at, n) for source, at, n in own if n and tables[source]]
        slices += [table.slice_request(at, n) for table, at, n in kept]
        starts.append(starts[-1] + sum(n for *_, n in kept))
    return slices, starts


def _logprobs(tables: Sequence[Any], runs: Runs) -> LogprobsLists:
    # A row is as wide as the widest request's, and the front end ignores the rest.
    width = max(table.logprobs.shape[1] for table in tables if table)

    def widened(table: LogprobsLists) -> LogprobsLists:
        padding = (0, 0), (0, width - table.logprobs.shape[1])
        return LogprobsLists(*(np.pad(part, padding) for part in table[:2]), *table[2:])

    slices, starts = _slices([table and widened(table) for table in tables], runs)
    *columns, _ = zip(*slices, strict=True)
    return LogprobsLists(*map(np.concatenate, columns), starts)
