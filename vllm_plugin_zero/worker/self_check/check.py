"""Decodes a few tokens in rounds and in stock steps at start-up, and compares them."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm import SamplingParams

from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.messages import StepPlan
from vllm_plugin_zero.executor.recordings import Ranks
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.stages.core.base import Trial
from vllm_plugin_zero.upstream.runner import BaseRunner
from vllm_plugin_zero.worker.self_check.drafts import DraftTally
from vllm_plugin_zero.worker.self_check.made_up import MadeUpBatch, MadeUpRequest

# These stages' trials make the first batch. After each of its bursts the last request
# leaves, so that each common variant of the round runs, and each speculation length.
_FIRST_BATCH = "sample", "truncation", "logprobs"
_ALTERNATIVES = 20
# The stock steps report the alternatives that these options would rule out.
_TRUNCATING = "temperature", "top_k", "min_p"
# Rounding moves an unlikely token's logprob further. So for each such distance below the
# most likely token, the logprobs may differ by one more near-tie.
_TAIL_DEPTH = 10
# Drafts are compared once for these trials, or for this many prompts after a miss.
_DRAFT_TRIALS = {f"drafter {n}": Trial(prompt=(100, 110 + n, 120 + n)) for n in range(4)}
_DRAFT_PROMPTS = 12


class _Tolerance(NamedTuple):
    # In logits. Rounding depends on the batch's shape, and can reorder closer tokens.
    near_tie: float
    # A trial fails once this many of its prompts disagree, out of `2 * strikes - 1`.
    # Rounding has outliers, as when it picks another expert, but a fault recurs.
    strikes: int


_FLOAT32, _FEWER_BITS = _Tolerance(0.02, 1), _Tolerance(0.5, 3)


class SelfCheckError(RuntimeError):
    """Rounds and stock steps disagree."""


def self_check(runner: BaseRunner, trials: Mapping[str, Trial], ranks: Ranks) -> None:
    """`trials` has a request for each stage, by its name."""
    start, counts = time.perf_counter(), [*batch_sizes(runner.vllm_config)]
    lengths = chain(counts, repeat(counts[-1]))
    plans = [StepPlan(rounds, next(lengths)) for rounds in (1, 1, 2)]
    first = {name: trials[name] for name in _FIRST_BATCH}
    others = {name: trial for name, trial in trials.items() if name not in first}
    middle = StepPlan(2, counts[len(counts) // 2])
    runner.kv_connector.set_disabled(True)
    try:
        unchecked = [
            *_check_all(runner, first, plans, ranks, _check),
            *_check_all(runner, others, [middle], ranks, _check),
        ]
        if runner.get_draft_model() is not None:
            plans = [StepPlan(2, counts[0])]
            if _check_all(runner, _DRAFT_TRIALS, plans, ranks, _check_drafts):
                unchecked.append("drafter")
    finally:
        runner.kv_connector.set_disabled(False)
    if unchecked:
        logger.warning(
            "The engine's limits leave no room for the start-up self-check of: %s",
            ", ".join(unchecked),
        )
    logger.debug("The self-check passed in %.2f s.", time.perf_counter() - start)


def _check_all(
    runner: BaseRunner,
    trials: Mapping[str, Trial],
    plans: list[StepPlan],
    ranks: Ranks,
    check: Callable[..., None],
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
        check(runner, batch, dict(fitting[at : at + size]), plans, ranks)
    return [name for name in trials if name not in dict(fitting)]


def _check(
    runner: BaseRunner,
    batch: MadeUpBatch,
    trials: Mapping[str, Trial],
    plans: list[StepPlan],
    ranks: Ranks,
) -> None:
    """Decodes once if all trials agree, and else again with other prompts."""
    quantised = (
        runner.model_config.quantization or runner.cache_config.cache_dtype != "auto"
    )
    exact = runner.dtype == torch.float32 and not quantised
    near_tie, needed = _FLOAT32 if exact else _FEWER_BITS
    strikes: Counter[str] = Counter()
    for attempt, to_come in enumerate(reversed(range(2 * needed - 1))):
        varied = {name: _varied(trial, attempt) for name, trial in trials.items()}
        found = {
            our.request_id: problem
            for our, theirs in _decode_both(runner, batch, varied, plans, ranks)
            if (problem := _disagreement(our, theirs, near_tie))
        }
        strikes.update(found.keys())
        failed = {name: text for name, text in found.items() if strikes[name] == needed}
        ranks.attempt(partial(_raise_first, failed))
        if not ranks.any(any(count + to_come >= needed for count in strikes.values())):
            return


def _check_drafts(
    runner: BaseRunner,
    batch: MadeUpBatch,
    trials: Mapping[str, Trial],
    plans: list[StepPlan],
    ranks: Ranks,
) -> None:
    tally = DraftTally()
    for attempt in range(_DRAFT_PROMPTS // len(trials)):
        varied = {name: _varied(trial, attempt) for name, trial in trials.items()}
        for our, theirs in _decode_both(runner, batch, varied, plans, ranks):
            tally.add(our, theirs, plans[-1].drafts)
        if not ranks.any(bool(tally.misses)):
            return
    problem = tally.problem()
    ranks.attempt(partial(_raise_first, {"drafter": problem} if problem else {}))


def _varied(trial: Trial, attempt: int) -> Trial:
    """Only the first token changes, since a trial may rely on its length and its end."""
    return trial._replace(prompt=(trial.prompt[0] + attempt, *trial.prompt[1:]))


def _raise_first(problems: Mapping[str, str]) -> None:
    for name, problem in problems.items():
        raise SelfCheckError(f"with the {name} stage, a round {problem}")


def _decode_both(
    runner: BaseRunner,
    batch: MadeUpBatch,
    trials: Mapping[str, Trial],
    plans: list[StepPlan],
    ranks: Ranks,
) -> list[tuple[MadeUpRequest, MadeUpRequest]]:
    """Each trial's request after rounds, and after as many tokens of stock steps."""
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
    return [*zip(ours, stock, strict=True)]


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


def _disagreement(
    our: MadeUpRequest, theirs: MadeUpRequest, near_tie: float
) -> str | None:
    """What the rounds did that a near-tie does not excuse."""
    if len(our.tokens) < 2:
        return "gave no token"
    for token, mask in zip(our.tokens, our.masks, strict=False):
        if our.params.top_k == 1 and mask != [token]:
            return f"gave token {token} the sampling mask {mask}"
    # Near-ties reorder some experts, but a row from elsewhere shares few.
    if our.experts and our.tokens[0] == theirs.tokens[0]:
        shared = np.mean(np.sort(our.experts[0]) == np.sort(theirs.experts[0]))
        if shared < 0.25:
            return "returned other experts than a stock step"
    for at, (token, expected) in enumerate(zip(our.tokens, theirs.tokens, strict=True)):
        scores = theirs.logprobs[at]
        best = scores[expected]
        # A token that is not listed is at least as unlikely as all that are.
        gap = best - scores.get(token, min(scores.values()))
        if gap > near_tie and theirs.params.logprobs:
            return (
                f"chose token {token} where a stock step chose {expected}, "
                f"whose logit is at least {gap:.2f} higher"
            )
        if token != expected:
            break  # From here on their contexts differ.
        for listed, value in (our.logprobs[at] if our.logprobs else {}).items():
            if not _is_rounding(
                value, stock := scores.get(listed, value), best, near_tie
            ):
                return (
                    f"gave a logprob of {value:.2f} where a stock step gave {stock:.2f}"
                )
    return None


def _is_rounding(value: float, stock: float, best: float, near_tie: float) -> bool:
    """Whether two logprobs of one token agree. `best` is the most likely token's."""
    if not (isfinite(value) and isfinite(stock)):
        return bool(np.array_equal(value, stock, equal_nan=True))
    depth = max(best - max(value, stock), 0)
    return abs(value - stock) <= near_tie * (1 + depth / _TAIL_DEPTH)
