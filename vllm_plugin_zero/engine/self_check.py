"""Decodes a few tokens in rounds and in stock steps at start-up, and compares them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from typing import Any

import numpy as np
import torch
from vllm import SamplingParams

from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.made_up import MadeUpBatch, MadeUpRequest
from vllm_plugin_zero.engine.messages import StepPlan
from vllm_plugin_zero.executor.recordings import Ranks
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.stages.base import Trial
from vllm_plugin_zero.upstream.runner import BaseRunner

# These stages' trials make the first batch. After each of its bursts the last request
# leaves, so that each common variant of the round runs, and each speculation length.
_FIRST_BATCH = "sample", "truncation", "logprobs"
_ALTERNATIVES = 20
# The stock steps report the alternatives that these options would rule out.
_TRUNCATING = "temperature", "top_k", "min_p"
# In logits. Rounding depends on the shape of the batch, and can reorder closer tokens.
_NEAR_TIE_32_BITS, _NEAR_TIE = 0.02, 0.5


class SelfCheckError(RuntimeError):
    """Rounds and stock steps disagree."""


def self_check(runner: BaseRunner, trials: Mapping[str, Trial], ranks: Ranks) -> None:
    """`trials` has a request for each stage, by its name."""
    start, counts = time.perf_counter(), [*batch_sizes(runner.vllm_config)]
    lengths = chain(counts, repeat(counts[-1]))
    plans = [StepPlan(rounds, next(lengths)) for rounds in (1, 1, 2)]
    first = {name: trials[name] for name in _FIRST_BATCH}
    others = {name: trial for name, trial in trials.items() if name not in first}
    runner.kv_connector.set_disabled(True)
    try:
        unchecked = [
            *_check_all(runner, first, plans, ranks),
            *_check_all(runner, others, [StepPlan(2, counts[len(counts) // 2])], ranks),
        ]
    finally:
        runner.kv_connector.set_disabled(False)
    if unchecked:
        logger.warning(
            "The engine's limits leave no room for the start-up self-check of: %s",
            ", ".join(unchecked),
        )
    logger.debug("The self-check passed in %.2f s.", time.perf_counter() - start)


def _check_all(
    runner: BaseRunner, trials: Mapping[str, Trial], plans: list[StepPlan], ranks: Ranks
) -> list[str]:
    """In as few batches as fit. Returns the names of the trials that fit none."""
    drafts, gain = runner.num_speculative_steps, 1 + sum(plan.tokens for plan in plans)
    fitting = [
        (name, trial)
        for name, trial in trials.items()
        if trial.prompt_len + gain + drafts < runner.max_model_len
    ]
    length = gain + max((trial.prompt_len for _, trial in fitting), default=0)
    batch = MadeUpBatch(runner, length)
    prefill = max((len(trial.prompt) for _, trial in fitting), default=1) + drafts
    size = min(
        *map(max, batch_sizes(runner.vllm_config).values()),
        batch.capacity,
        runner.max_num_tokens // prefill,
    )
    if (size := min(ranks.gather(size))) < 1:
        return [*trials]
    for at in range(0, len(fitting), size):
        _check(runner, batch, dict(fitting[at : at + size]), plans, ranks)
    return [name for name in trials if name not in dict(fitting)]


def _check(
    runner: BaseRunner,
    batch: MadeUpBatch,
    trials: Mapping[str, Trial],
    plans: list[StepPlan],
    ranks: Ranks,
) -> None:
    ours = [_request(runner, name, t, t.options) for name, t in trials.items()]
    with batch.admitted(ours):
        for left, plan in enumerate(plans):
            ranks.attempt(partial(batch.decode, ours[: max(len(ours) - left, 1)], plan))

    stock = [_request(runner, name, t, _oracle(runner, t)) for name, t in trials.items()]
    with _processed_logprobs(runner), batch.admitted(stock):
        while behind := [
            theirs
            for theirs, our in zip(stock, ours, strict=True)
            if len(theirs.tokens) < len(our.tokens)
        ]:
            batch.decode(behind)

    exact = runner.dtype == torch.float32 and runner.model_config.quantization is None
    near_tie = _NEAR_TIE_32_BITS if exact else _NEAR_TIE
    ranks.attempt(partial(_compare, ours, stock, near_tie))


def _request(
    runner: BaseRunner, name: str, trial: Trial, options: Mapping[str, Any]
) -> MadeUpRequest:
    # Without a seed of its own, a request would draw one from the engine's.
    params = SamplingParams(max_tokens=runner.max_model_len, ignore_eos=True, seed=0)
    for option, value in {"temperature": 0, **options}.items():
        setattr(params, option, value)  # Some are beyond what vLLM lets a user ask.
    prompt = [0] * trial.skipped + [token % runner.vocab_size for token in trial.prompt]
    return MadeUpRequest(name, prompt, params, trial)


def _oracle(runner: BaseRunner, trial: Trial) -> dict[str, Any]:
    options = {k: value for k, value in trial.options.items() if k not in _TRUNCATING}
    if "logprob_token_ids" in options:
        return options
    return options | {"logprobs": min(_ALTERNATIVES, runner.vocab_size)}


@contextmanager
def _processed_logprobs(runner: BaseRunner) -> Iterator[None]:
    """A near-tie must be judged after biases and penalties."""
    mode = runner.sampler.logprobs_mode
    runner.sampler.logprobs_mode = mode.replace("raw", "processed")
    try:
        yield
    finally:
        runner.sampler.logprobs_mode = mode


def _compare(
    ours: Sequence[MadeUpRequest], stock: Sequence[MadeUpRequest], near_tie: float
) -> None:
    for our, theirs in zip(ours, stock, strict=True):
        where = f"with the {our.request_id} stage, a round"
        if len(our.tokens) < 2:
            raise SelfCheckError(f"{where} gave no token")
        for token, mask in zip(our.tokens, our.masks, strict=False):
            if our.params.top_k == 1 and mask != [token]:
                raise SelfCheckError(
                    f"{where} gave token {token} the sampling mask {mask}"
                )
        # Near-ties reorder some experts, but a row from elsewhere shares few.
        if our.experts and our.tokens[0] == theirs.tokens[0]:
            shared = np.mean(np.sort(our.experts[0]) == np.sort(theirs.experts[0]))
            if shared < 0.25:
                raise SelfCheckError(f"{where} returned other experts than a stock step")
        for at, (token, expected) in enumerate(
            zip(our.tokens, theirs.tokens, strict=True)
        ):
            scores = theirs.logprobs[at]
            # A token that is not listed is at least as unlikely as all that are.
            gap = scores[expected] - scores.get(token, min(scores.values()))
            if gap > near_tie and theirs.params.logprobs:
                raise SelfCheckError(
                    f"{where} chose token {token} where a stock step chose {expected}, "
                    f"whose logit is at least {gap:.2f} higher"
                )
            if token != expected:
                break  # From here on their contexts differ.
            for listed, value in (our.logprobs[at] if our.logprobs else {}).items():
                if abs(value - scores.get(listed, value)) > near_tie:
                    raise SelfCheckError(
                        f"{where} gave a logprob of {value:.2f} "
                        f"where a stock step gave {scores[listed]:.2f}"
                    )
