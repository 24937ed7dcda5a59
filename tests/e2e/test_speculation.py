"""Speculating rounds give plain decoding's tokens, and count what they did."""

from collections import Counter
from functools import partial
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import models
from tests.e2e import traffic
from tests.engines import MAX_MODEL_LEN, Engine, greedy, needs_draft_temperature, slow
from tests.models import random_prompts

K = 4
PROMPTS = [*random_prompts(range(1, K + 3)), [7, 8, 9] * 6, *random_prompts([15, 33])]
# Method, and the share of its drafts that should be accepted.
DRAFTERS = {
    "self": (1.0, 1.0),
    "near-copy": (0.1, 0.9),
    "unrelated": (0.0, 0.05),
    "ngram": (0.01, 1.0),
    "ngram_gpu": (0.01, 1.0),
    "suffix": (0.01, 1.0),
    "eagle": (0.02, 0.95),
    "eagle3": (0.001, 0.95),
    "mtp": (0.01, 0.95),
}
COOLER_DRAFTS = {"draft_sample_method": "probabilistic", "draft_temperature_scale": 0.3}


def speculation(name, folder):
    """Returns a target model and a speculative config for it."""
    # Smaller weights make a target that repeats itself, which some drafters need.
    tame = (
        {} if name in ("self", "near-copy", "unrelated") else {"initializer_range": 0.02}
    )
    if name == "mtp":
        return models.save_mtp_model(folder / "target", **tame), {"method": "mtp"}
    target = models.save_model(folder / "target", "llama", **tame)
    save_draft = partial(models.save_model, folder / "draft", "llama")
    method, make = {
        "self": ("draft_model", lambda: target),
        "near-copy": ("draft_model", partial(save_draft, noise=0.01)),
        "unrelated": ("draft_model", partial(save_draft, seed=1)),
        "eagle": ("eagle", partial(models.save_eagle, folder / "draft", target)),
        "eagle3": ("eagle3", partial(models.save_eagle3, folder / "draft", target)),
    }.get(name, (name, None))
    if name.startswith("ngram"):
        return target, {"method": name, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    return target, {"method": method} | ({"model": make()} if make else {})


class Trio:
    """One target: speculating in bursts, speculating in stock steps, and plain."""

    def __init__(self, name, folder, speculative=(), **options):
        self.name = name
        target, config = speculation(name, folder)
        config |= {"num_speculative_tokens": K, **dict(speculative)}
        self.plain = Engine(target, on=False)
        self.stock = Engine(target, on=False, speculative_config=dict(config), **options)
        self.zero = Engine(target, speculative_config=dict(config), **options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.plain, self.stock, self.zero:
            pass

    def check(self, prompts, params):
        answers = self.zero.generate(prompts, params)
        assert answers == self.plain.generate(prompts, params)
        assert self.zero.stats["burst_tokens"] > 0
        return answers


@pytest.fixture(scope="module", params=DRAFTERS)
def trio(request, tmp_path_factory):
    # The two schedulers take turns; `cramped` below runs one drafter on both.
    sync = list(DRAFTERS).index(request.param) % 2
    options = {"async_scheduling": not sync, "disable_log_stats": False}
    with Trio(request.param, tmp_path_factory.mktemp("models"), **options) as engines:
        yield engines


@pytest.mark.parametrize("drafts", [K, K // 2, 0])
@pytest.mark.parametrize("rounds", [slow(1), 3, slow(16)])
def test_greedy_equals_plain_decoding(trio, rounds, drafts):
    with trio.zero.bursts_of(rounds, drafts):
        trio.check(PROMPTS, greedy(50))
    stats = trio.zero.stats
    # A queued burst of 16 books 80 tokens, which may reach the model's length.
    assert set(stats["fallbacks"]) <= (
        {"speculation near max_model_len"} if rounds == 16 else set()
    )
    assert stats["step_kinds"]["FIRST_PROPOSAL"] == stats["rounds"]
    if drafts == K:
        assert stats["step_kinds"]["OTHER_PROPOSAL"] == (K - 1) * stats["rounds"]
        low, high = DRAFTERS[trio.name]
        assert low <= stats["accepted"] / stats["proposed"] <= high
    if drafts == 0:
        assert stats["proposed"] == 0
    trio.zero.assert_idle()


def test_the_speculation_length_may_change_at_every_burst(trio):
    lengths = iter([0, K, K // 2, K, 0, K // 2] * 100)
    # The second request makes stock steps follow short bursts.
    requests = [
        {
            "prompt": PROMPTS[-1],
            "params": greedy(80),
            "arrives": 0,
            "aborted_after": None,
        },
        *(
            {"prompt": [9], "params": greedy(2), "arrives": step, "aborted_after": None}
            for step in (3, 7, 12)
        ),
    ]
    with (
        trio.zero.bursts_of(2, lambda: next(lengths)),
        trio.zero.counting(),
    ):
        answers = traffic.play(trio.zero, requests)
    assert [answers[0]] == trio.plain.generate(PROMPTS[-1:], greedy(80))
    assert trio.zero.stats["proposed"] > 0
    if trio.name == "self":  # So the draft's KV cache stayed whole.
        assert trio.zero.stats["accepted"] == trio.zero.stats["proposed"]


def test_rounds_draft_what_stock_steps_draft(trio):
    """A seed's tokens depend on each draft, so equal tokens mean equal drafts."""
    sampling = [{}, {"temperature": 0.05}, {"temperature": 0.1, "top_k": 3, "top_p": 0.9}]
    # Suffix decoding also drafts from whichever requests happen to have finished.
    prompts = PROMPTS[-1:] if trio.name == "suffix" else PROMPTS
    for seed, options in enumerate(sampling):
        for engine in (trio.zero, trio.stock):
            engine.drain()
            engine.runner.speculator.reset_state()
        params = greedy(60, seed=seed, **{"temperature": 1.0} | options)
        assert trio.zero.generate(prompts, params) == trio.stock.generate(prompts, params)
        assert trio.zero.stats["proposed"] > 0


def test_stops_within_accepted_tokens(trio):
    prompt = PROMPTS[-2]
    [(tokens, _, _)] = trio.plain.generate([prompt], greedy(40))
    with trio.zero.bursts_of(8, K):
        for end in range(1, 2 * K + 4):
            sequence = {"stop_token_sequences": [tokens[max(end - 2, 0) : end + 1]]}
            params = [
                greedy(40, stop_token_ids=[tokens[end]]),
                greedy(40, extra_args=sequence),
                greedy(end + 1),
            ]
            answers = trio.check([prompt] * 3, params)
            assert len(answers[2].tokens) == end + 1
            if all(len(answer.tokens) > 1 for answer in answers):
                assert trio.zero.stats["burst_tokens"] == sum(
                    len(answer.tokens) - 1 for answer in answers
                )


@pytest.mark.slow
def test_the_model_length_limit(trio):
    for room in (*range(1, K + 3), 2 * K + 3, 40):
        prompts = random_prompts([MAX_MODEL_LEN - room, 10])
        with trio.zero.bursts_of(16, K):
            limited, _ = trio.check(prompts, greedy(60))
        assert (len(limited.tokens), limited.finish_reason) == (room, "length")
        assert set(trio.zero.stats["fallbacks"]) <= {"speculation near max_model_len"}


@pytest.fixture(scope="module", params=["self-async", "self-sync", "eagle-async"])
def cramped(request, tmp_path_factory):
    name, scheduling = request.param.split("-")
    with Trio(
        name,
        tmp_path_factory.mktemp("models"),
        async_scheduling=scheduling == "async",
        num_gpu_blocks_override=14,
        max_num_batched_tokens=32,
        max_num_seqs=4,
    ) as engines:
        yield engines


def test_the_drafts_kv_survives_preemption_and_the_prefix_cache(cramped):
    zero, prompts = cramped.zero, random_prompts([20, 30, 9, 17], seed=3)
    preempt = zero.scheduler._preempt_request
    with (
        zero.bursts_of(3, K),
        patch.object(zero.scheduler, "_preempt_request", wraps=preempt) as spy,
    ):
        answers = cramped.check(prompts, greedy(70))
        assert spy.call_count > 0
        counts = Counter(accepted=zero.stats["accepted"], proposed=zero.stats["proposed"])

        cramped.check(prompts[:1], greedy(70))
        [output] = zero.outputs([prompts[0] + answers[0].tokens[:50]], greedy(20))
        assert output.num_cached_tokens >= 48
        assert list(output.outputs[0].token_ids) == answers[0].tokens[50:]
        counts.update(accepted=zero.stats["accepted"], proposed=zero.stats["proposed"])
    assert counts["accepted"] > 0
    if cramped.name == "self":
        assert counts["accepted"] == counts["proposed"]


@pytest.mark.slow
@settings(max_examples=25)
@given(scenario=traffic.scenarios([0]), rounds=st.sampled_from([1, 3, 16]))
def test_random_traffic_loses_no_token_and_no_block(cramped, scenario, rounds):
    requests = scenario["requests"]
    expected = cramped.plain.generate(
        [r["prompt"] for r in requests], [r["params"] for r in requests]
    )
    traffic.check(cramped.zero, scenario, expected, rounds)


def test_filler_is_not_counted_as_proposed(llama, stock):
    config = {"method": "ngram", "num_speculative_tokens": K, "prompt_lookup_min": 1}
    config["prompt_lookup_max"] = 1
    prompt = random_prompts([60])[0]
    with Engine(llama, speculative_config=config) as zero, zero.bursts_of(4, K):
        [answer] = zero.generate([prompt], greedy(50))
    assert [answer] == stock.generate([prompt], greedy(50))

    # Replay the lookup by hand: propose what followed the last token's latest copy.
    text, at, proposed, rounds = prompt + answer.tokens, len(prompt) + 1, 0, 0
    while at < len(text):
        earlier = [i for i in range(at - 1) if text[i] == text[at - 1]]
        real = text[earlier[-1] + 1 : at][:K] if earlier else []
        drafts = real + [text[at - 1]] * (K - len(real))
        right = [a == b for a, b in zip(drafts, text[at:], strict=False)]
        at += [*right, False].index(False) + 1
        proposed, rounds = proposed + len(real), rounds + 1
    assert 0 < proposed < K * rounds
    assert zero.stats["proposed"] == proposed


def test_per_request_figures_equal_those_of_stock_steps(tmp_path):
    options = {"per_request_spec_decode_metrics": "detailed"}
    with Trio("near-copy", tmp_path, **options) as trio, trio.zero.bursts_of(8, K):
        ours, theirs = (
            engine.outputs(PROMPTS[-1:], greedy(60))[0].outputs[0].spec_decode_metrics
            for engine in (trio.zero, trio.stock)
        )
    assert ours == theirs
    assert sum(ours.per_step_accepted) == trio.zero.stats["accepted"] > 0


@needs_draft_temperature
def test_rounds_draft_and_verify_at_the_drafts_own_temperature(tmp_path):
    with Trio("near-copy", tmp_path, COOLER_DRAFTS) as trio:
        params = greedy(40, temperature=1.5, seed=1)
        assert trio.zero.generate(PROMPTS, params) == trio.stock.generate(PROMPTS, params)
        assert 0 < trio.zero.stats["accepted"] < trio.zero.stats["proposed"]


def test_a_verifier_that_rounds_lack_runs_stock_steps(llama):
    config = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
    config |= {"rejection_sample_method": "fly", "fly_window_size": 1}
    with Engine(llama, on=False, speculative_config=config) as stock:
        expected = stock.generate(PROMPTS[:2], greedy(5))  # This verifier is lossy.
    with Engine(llama, bursts=False, speculative_config=config) as zero:
        assert zero.generate(PROMPTS[:2], greedy(5)) == expected
    assert set(zero.stats["fallbacks"]) == {
        "--speculative-config.rejection_sample_method fly"
    }
