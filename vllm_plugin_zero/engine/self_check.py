"""Decodes a few tokens in rounds and in stock steps at start-up, and compares them."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.made_up import MadeUpBatch, MadeUpRequest
from vllm_plugin_zero.engine.messages import StepPlan
from vllm_plugin_zero.executor.recordings import Ranks
from vllm_plugin_zero.executor.shapes import draft_counts
from vllm_plugin_zero.log import logger

# Each decodes greedily through another variant of the round. After each burst the last
# request leaves, so every variant runs, and the first burst has padding on a GPU.
_OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 1, "top_k": 1},
    {"temperature": 0, "logprobs": 1},
]
_PROMPT_LENS = 3, 2, 2
_ALTERNATIVES = 20
# In logits. Rounding depends on the shape of the batch, and can reorder closer tokens.
_NEAR_TIE_32_BITS, _NEAR_TIE = 0.02, 0.5


class SelfCheckError(RuntimeError):
    """Rounds and stock steps disagree."""


def self_check(runner: GPUModelRunner, ranks: Ranks) -> None:
    start, drafts = time.perf_counter(), runner.num_speculative_steps
    lengths = chain(draft_counts(drafts), repeat(0))
    plans = [StepPlan(rounds, next(lengths)) for rounds in (1, 1, 2)]
    length = max(_PROMPT_LENS) + 1 + sum(plan.tokens for plan in plans)
    batch = MadeUpBatch(runner, length)
    size = min(
        len(_OPTIONS),
        batch_sizes(runner.vllm_config)[-1],
        batch.capacity,
        runner.max_num_tokens // (max(_PROMPT_LENS) + drafts),
    )
    if ranks.any(size < 1 or length + drafts >= runner.max_model_len):
        logger.warning("The engine's limits leave no room for the start-up self-check.")
        return

    ours = [_request(runner, i, length, **_OPTIONS[i]) for i in range(size)]
    with batch.admitted(ours):
        for index, plan in enumerate(plans):
            batched = ours[: len(plans) - index]
            ranks.attempt(partial(batch.decode, batched, plan))

    greedy = {"temperature": 0, "logprobs": min(_ALTERNATIVES, runner.vocab_size)}
    stock = [_request(runner, i, length, **greedy) for i in range(size)]
    with batch.admitted(stock):
        while behind := [
            theirs
            for theirs, our in zip(stock, ours, strict=True)
            if len(theirs.tokens) < len(our.tokens)
        ]:
            batch.decode(behind)

    exact = runner.dtype == torch.float32 and runner.model_config.quantization is None
    ranks.attempt(
        partial(_compare, ours, stock, _NEAR_TIE_32_BITS if exact else _NEAR_TIE)
    )
    logger.debug("The self-check passed in %.2f s.", time.perf_counter() - start)


def _request(
    runner: GPUModelRunner, index: int, length: int, **options: Any
) -> MadeUpRequest:
    prompt = [
        (100 + 31 * index + i) % runner.vocab_size for i in range(_PROMPT_LENS[index])
    ]
    # Without a seed of its own, a request would draw one from the engine's.
    params = SamplingParams(max_tokens=length, ignore_eos=True, seed=0, **options)
    return MadeUpRequest(f"self-check-{index}", prompt, params)


def _compare(
    ours: Sequence[MadeUpRequest], stock: Sequence[MadeUpRequest], near_tie: float
) -> None:
    for our, theirs in zip(ours, stock, strict=True):
        if len(our.tokens) < 2:
            raise SelfCheckError("a round gave no token")
        for at, (token, expected) in enumerate(
            zip(our.tokens, theirs.tokens, strict=True)
        ):
            scores = theirs.logprobs[at]
            # A token that is not listed is at least as unlikely as all that are.
            gap = scores[expected] - scores.get(token, min(scores.values()))
            if gap > near_tie:
                raise SelfCheckError(
                    f"a round chose token {token} where a stock step chose {expected}, "
                    f"whose logit is at least {gap:.2f} higher"
                )
            if token != expected:
                break  # From here on their contexts differ.
            if our.logprobs and abs(our.logprobs[at][token] - scores[token]) > near_tie:
                raise SelfCheckError(
                    f"a round gave a logprob of {our.logprobs[at][token]:.2f} "
                    f"where a stock step gave {scores[token]:.2f}"
                )
