"""What a family's bursts must get right beyond plain decoding."""

from unittest.mock import patch

import pytest

from tests.engines import greedy
from tests.families.newest import LIKELY
from tests.models import random_prompts


def _scores(output):
    [answer] = output.outputs
    pairs = zip(answer.logprobs, answer.token_ids, strict=True)
    return [scores[token].logprob for scores, token in pairs]


def _assert_same(ours, theirs, skipped=0):
    """Logprobs too, which show a wrong state long before the tokens do."""
    assert ours.outputs[0].token_ids[skipped:] == theirs.outputs[0].token_ids
    assert _scores(ours)[skipped:] == pytest.approx(_scores(theirs), abs=0.02)


def check_blocks_neighbours_and_prefixes(engine):
    """The first request crosses a block's end after the second has stopped."""
    size = engine.scheduler.block_size  # A multiple of each group's.
    # With a drafter, vLLM computes the last block of a hit again.
    hit = size * (1 + bool(engine.runner.speculator))
    prompts = random_prompts([hit + size - 6, 5])
    params = [greedy(14, logprobs=0), greedy(3, logprobs=0)]

    def run():
        first = engine.outputs(prompts, params)
        tokens = engine.stats["burst_tokens"]
        longer = prompts[0] + [*first[0].outputs[0].token_ids]
        [again] = engine.outputs([longer], greedy(6, logprobs=0))
        assert again.num_cached_tokens >= size
        return [*first, again], (tokens, engine.stats["burst_tokens"])

    with engine.stock_steps():
        expected, _ = run()
    with engine.bursts_of(4, engine.runner.num_speculative_steps):
        outputs, from_bursts = run()
    assert from_bursts[0] >= 13 and from_bursts[1] == 5
    for ours, theirs in zip(outputs, expected, strict=True):
        _assert_same(ours, theirs)
    engine.assert_idle()
    engine.llm.reset_prefix_cache()


def check_preemption(engine):
    """A resumed request goes on as a new one with its tokens for a prompt would."""
    front, [prompt] = engine.llm.llm_engine, random_prompts([9], seed=1)
    spy = patch.object(engine.runner, "add_requests", wraps=engine.runner.add_requests)
    with engine.bursts_of(2, engine.runner.num_speculative_steps), spy as admissions:
        front.add_request("a", {"prompt_token_ids": prompt}, greedy(30, logprobs=0))
        request = next(iter(engine.scheduler.requests.values()))
        while request.num_output_tokens < 3:
            front.step()
        with engine.counting():
            engine.llm.reset_prefix_cache(reset_running_requests=True)
            while front.has_unfinished_requests():
                finished = front.step()
    assert request.num_preemptions == 1 and engine.stats["burst_tokens"] > 3
    steps = [call.args[0] for call in admissions.call_args_list]
    resumed = [r.prefill_token_ids for step in steps for r in step.scheduled_new_reqs][-1]
    engine.drain()
    engine.llm.reset_prefix_cache()
    # The list is the scheduler's own, and has grown since.
    known = next(
        s for s in steps[::-1] if s.scheduled_new_reqs
    ).total_num_scheduled_tokens
    kept = known - len(prompt)
    with engine.stock_steps():
        [expected] = engine.outputs([resumed[:known]], greedy(30 - kept, logprobs=0))
    _assert_same(finished[0], expected, kept)


def check_accepted_drafts(engine):
    """Each token is drawn from the two that a random drafter guesses."""
    likely = [*range(LIKELY.start, LIKELY.stop)]
    params = greedy(20, temperature=2, seed=1, allowed_token_ids=likely, logprobs=0)
    prompts = random_prompts([4])
    with engine.stock_steps():
        [expected] = engine.outputs(prompts, params)
    with engine.bursts_of(4, engine.runner.num_speculative_steps):
        [output] = engine.outputs(prompts, params)
    _assert_same(output, expected)
    assert 0 < engine.stats["accepted"] < engine.stats["proposed"]
