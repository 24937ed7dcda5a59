"""Decodes a few tokens in rounds and in stock steps at start-up, and compares them."""

from collections.abc import Mapping
from itertools import chain, count, repeat
from typing import Any

import torch
from vllm import SamplingParams

from vllm_plugin_zero.engine.batch_sizes import batch_sizes
from vllm_plugin_zero.engine.messages import StepPlan
from vllm_plugin_zero.hijack import hijacked
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.stages.core.base import Trial
from vllm_plugin_zero.upstream.runner import BaseRunner
from vllm_plugin_zero.worker import ranks
from vllm_plugin_zero.worker.self_check.judges import DraftJudge, Pair, TokenJudge
from vllm_plugin_zero.worker.self_check.made_up import MadeUpBatch, MadeUpRequest

# These stages' trials make the first batch. After each of its bursts the last request
# leaves, so that each common variant of the round runs, and each speculation length.
_FIRST_BATCH = "sample", "truncation", "logprobs"
_ALTERNATIVES = 20
# Left out of the stock steps, whose logprobs must list the tokens that these rule out.
_TRUNCATING = "temperature", "top_k", "min_p"
_DRAFT_TRIALS = {f"drafter {n}": Trial(prompt=(100, 110 + n, 120 + n)) for n in range(4)}
# Its answer is written among the skipped tokens. Only a drafter reads those.
_RECALL_TRIAL = {"text drafts": Trial({"logprobs": 1}, skipped=18)}
_WRONG_DRAFT = 10  # The one token of that answer which is written wrongly.

Trials = Mapping[str, Trial]
Sizes = dict[int, list[int]]  # Of the batches, by the number of drafts.


class SelfCheckError(RuntimeError):
    """Rounds and stock steps disagree."""


def self_check(runner: BaseRunner, trials: Trials) -> None:
    """`trials` has a request for each stage, by its name."""
    sizes = batch_sizes(runner.vllm_config)
    counts = [*sizes]
    lengths = chain(counts, repeat(counts[-1]))
    plans = [StepPlan(rounds, next(lengths)) for rounds in (1, 1, 2)]
    first = {name: trials[name] for name in _FIRST_BATCH}
    others = {name: trial for name, trial in trials.items() if name not in first}
    middle = StepPlan(2, counts[len(counts) // 2])
    tokens = _token_judge(runner)
    _check_all(runner, sizes, first, plans, tokens)
    _check_all(runner, sizes, others, [middle], tokens)
    if runner.get_draft_model() is not None:
        drafts = DraftJudge(counts[0])
        _check_all(runner, sizes, _DRAFT_TRIALS, [StepPlan(2, counts[0])], drafts)
        if drafts.prompts and not drafts.has_compared:
            logger.warning(
                "The start-up self-check could not compare any drafts, since rounds "
                "and stock steps chose different tokens for each of its prompts."
            )


def check_own_drafts(runner: BaseRunner, sizes: Sizes, trials: Trials) -> None:
    """Each width with drafts that are known to be right, and each option with drafts."""
    judge, counts = _token_judge(runner), [*sizes]
    options = {name: trial for name, trial in trials.items() if name not in _FIRST_BATCH}
    _check_all(runner, sizes, _RECALL_TRIAL, [StepPlan(1, n) for n in counts], judge)
    _check_all(runner, sizes, options, [StepPlan(2, counts[len(counts) // 2])], judge)


def _token_judge(runner: BaseRunner) -> TokenJudge:
    cache = runner.cache_config.cache_dtype
    quantised = runner.model_config.quantization or cache != "auto"
    return TokenJudge(float32=runner.dtype == torch.float32 and not quantised)


def _check_all(
    runner: BaseRunner,
    sizes: Sizes,
    trials: Trials,
    plans: list[StepPlan],
    judge: TokenJudge | DraftJudge,
) -> None:
    """Runs the trials in as few batches as it can."""
    drafts, gain = runner.num_speculative_steps, 1 + sum(plan.tokens for plan in plans)
    fitting = [
        (name, trial)
        for name, trial in trials.items()
        if trial.prompt_len + gain + drafts < runner.max_model_len
    ]
    length = gain + max((trial.prompt_len for _, trial in fitting), default=0)
    batch = MadeUpBatch(runner, length, keeps_drafts=isinstance(judge, DraftJudge))
    prefill = max((len(trial.prompt) for _, trial in fitting), default=1) + drafts
    room = batch.capacity, runner.max_num_tokens // prefill
    if (size := min(ranks.gather(min(*room, *map(max, sizes.values()))))) < 1:
        fitting, size = [], 1
    if unchecked := ", ".join(name for name in trials if name not in dict(fitting)):
        logger.warning("There is no room for the start-up self-check of: %s", unchecked)
    for at in range(0, len(fitting), size):
        for attempt in count():  # With other prompts, while any rank is in doubt.
            varied = {name: _varied(t, attempt) for name, t in fitting[at : at + size]}
            pairs = _decode_both(runner, batch, varied, plans)
            faults, in_doubt = judge.rule(pairs, attempt)
            ranks.attempt(_raise_first, faults)
            if not ranks.on_any(in_doubt):
                break


def _varied(trial: Trial, attempt: int) -> Trial:
    """Only the first token changes, since a trial may rely on its length and its end."""
    return trial._replace(prompt=(trial.prompt[0] + attempt, *trial.prompt[1:]))


def _raise_first(problems: Mapping[str, str]) -> None:
    for name, problem in problems.items():
        raise SelfCheckError(f"with the {name} stage, a round {problem}")


def _decode_both(
    runner: BaseRunner, batch: MadeUpBatch, trials: Trials, plans: list[StepPlan]
) -> list[Pair]:
    ours = [_request(runner, name, t, t.options) for name, t in trials.items()]
    stock = [_request(runner, name, t, _oracle(runner, t)) for name, t in trials.items()]

    def run_rounds() -> None:
        with batch.admitted(ours):
            for left, plan in enumerate(plans):
                members = ours[: max(len(ours) - left, 1)]
                ranks.attempt(batch.decode, members, plan)

    def run_stock_steps(lengths: list[int]) -> None:
        wanted = [*zip(stock, lengths, strict=True)]
        mode = runner.sampler.logprobs_mode.replace("raw", "processed")
        reason = "judge a near-tie after biases and penalties"
        processed = hijacked(runner.sampler, "logprobs_mode", mode, reason=reason)
        with processed, batch.admitted(stock):
            while behind := [r for r, length in wanted if len(r.tokens) < length]:
                batch.decode(behind, StepPlan())

    if trials.keys() == _RECALL_TRIAL.keys():
        run_stock_steps([1 + sum(plan.tokens for plan in plans)])
        [our], [theirs] = ours, stock
        our.least_tokens = 2 + len(plans)
        text = theirs.prompt[theirs.trial.skipped :] + theirs.tokens
        our.prompt[: len(text)] = text
        our.prompt[len(our.trial.prompt) + _WRONG_DRAFT] ^= 1
        run_rounds()
        del theirs.tokens[len(our.tokens) :]
    else:
        run_rounds()
        run_stock_steps([len(our.tokens) for our in ours])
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
