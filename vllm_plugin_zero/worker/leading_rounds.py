"""Joins the results of the rounds ahead of a stock step with that step's output."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput, SamplingMaskLists

from vllm_plugin_zero.executor.burst import Burst, BurstResult


def prepend_rounds(
    members: Sequence[str], bursts: Sequence[Burst], stock: ModelRunnerOutput
) -> None:
    """`bursts` are the parts in which `members` ran, in their order.

    A request that ended in a round still got a token in the stock step. vLLM drops that
    token, as it drops all after a request's end.
    """
    results = [burst.result() for burst in bursts]
    updates = [update for result in results for update in result.updates]
    index_of = {name: index for index, name in enumerate(stock.req_ids)}
    places = [index_of[name] for name in members]
    if any(result.logprobs is not None for result in results):
        stock.logprobs = _logprobs(stock, results, places)
    if stock.sampling_masks is not None:
        stock.sampling_masks = _sampling_masks(stock, results, places)
    for place, update in zip(places, updates, strict=True):
        stock.sampled_token_ids[place][:0] = update.tokens


def _order(
    stock: ModelRunnerOutput,
    stock_starts: Sequence[int] | None,
    stock_rows: int,
    parts: Iterable[tuple[BurstResult, bool]],
    places: Sequence[int],
) -> tuple[list[int], list[int]]:
    """For a table with a row for each token, the stock step's above the bursts'.

    Returns its rows in the order of the requests, and where each request's rows begin.
    Each of `parts` says whether that burst has rows in the table.
    """
    starts = stock_starts or range(len(stock.req_ids))
    rows = [
        [*range(start, start + len(tokens))]
        for start, tokens in zip(starts, stock.sampled_token_ids, strict=False)
    ]
    members, end = iter(places), stock_rows
    for result, has_rows in parts:
        for update, place in zip(result.updates, members, strict=False):
            start, end = end, end + has_rows * len(update.tokens)
            rows[place][:0] = range(start, end)
    return [*chain(*rows)], [*accumulate(map(len, rows), initial=0)]


def _logprobs(
    stock: ModelRunnerOutput, results: Sequence[BurstResult], places: Sequence[int]
) -> LogprobsLists:
    *own, own_starts = stock.logprobs
    parts = [(result, result.logprobs is not None) for result in results]
    order, starts = _order(stock, own_starts, len(own[0]), parts, places)
    tables = stock.logprobs, *filter(None, (result.logprobs for result in results))
    ids, values, ranks, _ = zip(*tables, strict=True)
    # A row is as wide as the widest request's, and the front end ignores the rest.
    width = max(table.shape[1] for table in ids)

    def joined(tables: Sequence[np.ndarray]) -> np.ndarray:
        padded = [np.pad(t, [(0, 0), (0, width - t.shape[1])]) for t in tables]
        return np.concatenate(padded)[order]

    return LogprobsLists(
        joined(ids), joined(values), np.concatenate(ranks)[order], starts
    )


def _sampling_masks(
    stock: ModelRunnerOutput, results: Sequence[BurstResult], places: Sequence[int]
) -> SamplingMaskLists:
    own = stock.sampling_masks
    tables = [own, *(result.sampling_masks for result in results)]
    masks = [
        table.token_ids[start:end]
        for table in tables
        for start, end in pairwise(table.offsets.tolist())
    ]
    parts = [(result, True) for result in results]
    own_starts, own_rows = own.cu_num_generated_tokens, len(own.offsets) - 1
    order, starts = _order(stock, own_starts, own_rows, parts, places)
    ordered = [masks[row] for row in order]
    offsets = np.cumsum([0, *map(len, ordered)])
    return SamplingMaskLists(np.concatenate(ordered), offsets, starts)
