"""Request options in bursts give what the switch off gives."""

import os
import random
from contextlib import nullcontext

import pytest
from vllm.sampling_params import RequestOutputKind

from tests import models
from tests.e2e.options import OPTIONS, SAMPLED, assert_same_output, random_request
from tests.engines import Answer, Engine, greedy
from tests.structures import validate_finished

# For each of the set-ups below.
REQUESTS = int(os.environ.get("DIFFERENTIAL_REQUESTS", 240)) // 4


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_stays_in_the_burst(zero, stock, name):
    rng = random.Random(0)
    prompts, params = zip(*(random_request(rng, [name]) for _ in range(6)), strict=True)
    expected = stock.outputs(prompts, params)
    for drafts in (0, 7):
        with zero.bursts_of(16, drafts):
            outputs = zero.outputs(prompts, params)
        zero.llm.reset_prefix_cache()
        for ours, theirs in zip(outputs, expected, strict=True):
            assert_same_output(ours, theirs, name)
        assert zero.stats["fallbacks"] == {}
        assert zero.stats["burst_tokens"] > 0
        assert (zero.stats["proposed"] > 0) == bool(drafts)
    if "logprob" not in name:  # The option must have had an effect to compare.
        plain = [greedy(p.max_tokens, ignore_eos=False) for p in params]
        answers = [Answer.of(output.outputs[0]) for output in expected]
        assert stock.generate(prompts, plain) != answers


def test_in_a_mixed_batch_each_gets_what_it_would_get_alone(zero):
    rng = random.Random(1)
    requests = [random_request(rng, [name]) for name in OPTIONS]
    together = zero.outputs(*zip(*requests, strict=True))
    for name, (prompt, params), ours in zip(OPTIONS, requests, together, strict=True):
        assert_same_output(ours, zero.outputs([prompt], params)[0], name)


@pytest.mark.parametrize("mode", ["processed_logprobs", "raw_logits"])
def test_logprobs_modes(llama, mode):
    prompt, params = random_request(random.Random(2), ["logit_bias", "top_k"])
    params.logprobs = 2
    with (
        Engine(llama, logprobs_mode=mode) as zero,
        Engine(llama, on=False, logprobs_mode=mode) as stock,
    ):
        assert_same_output(*(e.outputs([prompt], params)[0] for e in (zero, stock)), mode)
        assert zero.stats["burst_tokens"] > 0


def test_sampled_options_with_speculation(llama, tmp_path):
    draft = models.save_model(tmp_path, "llama", noise=0.01)
    config = {"method": "draft_model", "model": draft, "num_speculative_tokens": 3}
    rng = random.Random(3)
    requests = [random_request(rng, [name, "min_p", "logprobs"]) for name in OPTIONS]
    requests = [(prompt[:40], params) for prompt, params in requests]
    outputs = []
    for on in (False, True):
        with Engine(llama, on=on, speculative_config=dict(config)) as engine:
            outputs.append(engine.outputs(*zip(*requests, strict=True)))
    for name, theirs, ours in zip(OPTIONS, *outputs, strict=True):
        assert_same_output(ours, theirs, name)
    assert engine.stats["accepted"] > 0


def test_a_stop_sequence_waits_for_min_tokens(zero):
    params = greedy(9, min_tokens=4, allowed_token_ids=[7])
    params.extra_args = {"stop_token_sequences": [[7, 7]]}
    assert zero.generate([[5, 6]], params) == [([7] * 5, "stop", "[7, 7]")]


def arrive_at_random(engine, requests, rng):
    front, outputs = engine.llm.llm_engine, {}
    waiting = list(enumerate(requests))
    while waiting or front.has_unfinished_requests():
        while waiting and rng.random() < 0.4:
            index, (prompt, params) = waiting.pop()
            params = params.clone()
            params.output_kind = RequestOutputKind.FINAL_ONLY
            front.add_request(str(index), {"prompt_token_ids": prompt}, params)
        outputs |= {int(output.request_id): output for output in front.step()}
    return [outputs[index] for index in range(len(requests))]


@pytest.mark.timeout(600 + REQUESTS)
@pytest.mark.parametrize(
    "setup", ["roomy", "cramped", "ngram", "cramped draft_model", "timed", "timed ngram"]
)
def test_random_mixes(llama, stock, tmp_path, setup):
    rng, options, names = random.Random(setup), {}, list(OPTIONS)
    if "cramped" in setup:
        options = {"num_gpu_blocks_override": 14, "async_scheduling": setup != "cramped"}
    if "ngram" in setup:
        speculation = {"method": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    elif "draft_model" in setup:
        draft = models.save_model(tmp_path, "llama", noise=0.01)
        speculation = {"method": "draft_model", "model": draft}
    if speculating := setup.endswith(("ngram", "draft_model")):
        options["speculative_config"] = speculation | {"num_speculative_tokens": 3}
        # A seed's tokens depend on the drafts, so only greedy output equals plain.
        names = [name for name in names if name not in SAMPLED]

    if timed := "timed" in setup:  # The clock decides each burst, as it does for users.
        options["env"] = {"VLLM_ZERO_BURST_MS": ""}

    validated = 0
    with Engine(llama, disable_log_stats=False, **options) as zero:
        for _ in range(REQUESTS // 10):
            requests = [
                random_request(rng, rng.sample(names, rng.randint(0, 4)))
                for _ in range(9)
            ]
            requests.append(random_request(rng, ["structured_outputs"]))
            for prompt, params in requests:
                # With the switch off too, vLLM pads a one-token prompt with drafts
                # and then returns prompt logprobs for them.
                if speculating and len(prompt) == 1:
                    params.prompt_logprobs = None
            drafts = (
                rng.choice([3, 3, 1, 0])
                if speculating
                else rng.choice([7, 3, 1, 0, "chosen"])
            )
            rounds = rng.choice([1, 2, 3, 8, 16])
            with nullcontext() if timed else zero.bursts_of(rounds, drafts):
                ours = arrive_at_random(zero, requests, rng)
            theirs = stock.outputs(*zip(*requests, strict=True))
            for a, b, request in zip(ours, theirs, requests, strict=True):
                assert_same_output(a, b, request)
                validated += validate_finished(a, request[1], zero.llm.get_tokenizer())
        zero.assert_idle()
        stats = zero.llm.collective_rpc("zero_stats")[0]
        assert stats["burst_tokens"] > 3 * REQUESTS
        assert stats["accepted"] > 0
        assert validated > 0
        assert (zero.scheduler.pacer.switches.burst_ms > 0) == timed
        assert stats["rounds"] > stats["bursts"]
        metrics = {m.name: getattr(m, "value", 0) for m in zero.llm.get_metrics()}
        assert (metrics["vllm:num_preemptions"] > 0) == ("cramped" in setup)
