"""Bursts give the stock step's answers."""

import threading
from unittest.mock import patch

import pytest
from vllm import SamplingParams
from vllm.sampling_params import RepetitionDetectionParams

from tests.engines import MAX_MODEL_LEN, Engine, greedy, slow
from tests.models import EOS, random_prompts

BURST_LENGTHS = [1, 2, 3, 8, 16]
# Decoding starts just before, on and just after a block boundary.
PROMPTS = random_prompts([1, 2, 14, 15, 16, 17, 33])
SAMPLING = [
    {"temperature": 1.0},
    {"temperature": 0.7},
    {"temperature": 1.3, "top_k": 5},
    {"temperature": 0.9, "top_p": 0.6},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 1},
    {"temperature": 0.0},
]


def assert_same_and_bursting(zero, stock, prompts, params):
    answers = zero.generate(prompts, params)
    assert answers == stock.generate(prompts, params)
    assert zero.stats["fallbacks"] == {}
    assert zero.stats["burst_tokens"] > 0
    assert stock.stats["bursts"] == 0
    return answers


def sequences(*stops, **options):
    return greedy(40, extra_args={"stop_token_sequences": list(stops)}, **options)


@pytest.mark.parametrize("rounds", BURST_LENGTHS)
def test_max_tokens_at_every_offset(zero, stock, rounds):
    params = [greedy(count) for count in range(1, 36)]
    prompts = [PROMPTS[i % len(PROMPTS)] for i in range(len(params))]
    with zero.bursts_of(rounds):
        assert_same_and_bursting(zero, stock, prompts, params)
    zero.assert_idle()


@pytest.mark.parametrize("rounds", [n if n == 3 else slow(n) for n in BURST_LENGTHS])
@pytest.mark.parametrize("kind", ["id", "sequence"])
def test_the_device_stops_a_row_at_every_offset(zero, stock, rounds, kind):
    prompt = PROMPTS[2]
    [(tokens, _, _)] = stock.generate([prompt], greedy(40))
    ends = [i for i in range(1, 20) if kind == "sequence" or tokens[i] not in tokens[:i]]
    assert len(ends) >= 16
    with zero.bursts_of(rounds):
        for end in ends:
            if kind == "id":
                stopping = greedy(40, stop_token_ids=[tokens[end]])
            else:
                stopping = sequences(tokens[max(end - 2, 0) : end + 1])
            params = [stopping, greedy(40)]
            stopped, neighbour = assert_same_and_bursting(
                zero, stock, [prompt] * 2, params
            )
            assert stopped[:2] == (tokens[: end + 1], "stop")
            assert neighbour.tokens == tokens
            # Prefill gave each its first token, and the stopped row wrote no more.
            assert zero.stats["burst_tokens"] == end + 39


def test_eos_stops_a_row_on_the_device(zero, stock):
    prompts = random_prompts([5] * 16)
    params = [SamplingParams(temperature=2, seed=i, max_tokens=100) for i in range(16)]
    answers = assert_same_and_bursting(zero, stock, prompts, params)
    assert any(a.tokens[-1] == EOS and a.finish_reason == "stop" for a in answers)
    assert zero.stats["burst_tokens"] == sum(len(a.tokens) - 1 for a in answers)


@pytest.mark.parametrize("rounds", BURST_LENGTHS)
def test_the_model_length_limit(zero, stock, rounds):
    prompts = random_prompts([MAX_MODEL_LEN - room for room in (1, 2, 3, 9, 17, 18, 40)])
    with zero.bursts_of(rounds):
        answers = assert_same_and_bursting(zero, stock, prompts, greedy(100))
    assert [len(a.tokens) for a in answers] == [1, 2, 3, 9, 17, 18, 40]
    assert {a.finish_reason for a in answers} == {"length"}


@pytest.mark.parametrize("rounds", BURST_LENGTHS)
def test_seeded_sampling(zero, stock, rounds):
    params = [
        greedy(40, seed=(i - 3) << 40, **options) for i, options in enumerate(SAMPLING)
    ]
    with zero.bursts_of(rounds):
        together = assert_same_and_bursting(zero, stock, PROMPTS, params)
        # Alone, a request may run in another recording, and must not notice.
        for prompt, options, answer in zip(PROMPTS, params, together, strict=True):
            assert zero.generate([prompt], options) == [answer]


def test_requests_without_a_seed_differ(zero):
    answers = zero.generate([PROMPTS[2]] * 4, greedy(30, temperature=1.0))
    assert len({tuple(answer.tokens[1:]) for answer in answers}) == 4
    assert zero.stats["burst_tokens"] == 4 * 29


def test_stop_sequences_look_at_the_output_only(zero, stock):
    prompt = PROMPTS[2]
    [(tokens, _, _)] = stock.generate([prompt], greedy(40))
    params = [
        sequences([prompt[-1], *tokens[:2]]),
        sequences(tokens[:1]),
        sequences([0, 0], tokens[3:19]),
        sequences(tokens[38:40]),
    ]
    answers = assert_same_and_bursting(zero, stock, [prompt] * 4, params)
    assert [(len(a.tokens), a.finish_reason) for a in answers] == [
        (40, "length"),
        (1, "stop"),
        (19, "stop"),
        (40, "stop"),
    ]
    assert answers[3].stop_reason == str(tokens[38:40])


def test_more_stop_ids_than_the_device_holds(zero, stock):
    [(tokens, _, _)] = stock.generate([PROMPTS[2]], greedy(40))
    last = max(tokens[1:20])
    unused = [token for token in range(last) if token not in tokens]
    assert len(unused) > 32
    params = greedy(40, stop_token_ids=[*unused[:100], last])
    [answer] = assert_same_and_bursting(zero, stock, [PROMPTS[2]], params)
    assert answer.stop_reason == last


def test_a_stop_that_only_the_host_sees(zero, stock):
    loops = RepetitionDetectionParams(max_pattern_size=2, min_count=4)
    params = greedy(40, allowed_token_ids=[7], repetition_detection=loops)
    with zero.bursts_of(16):
        [answer] = assert_same_and_bursting(zero, stock, [PROMPTS[2]], params)
    assert answer == ([7] * 4, "repetition", "repetition_detected")


def test_counters(zero):
    with zero.bursts_of(8):
        zero.generate([PROMPTS[2]], greedy(20))
    assert zero.stats == {
        "bursts": 3,
        "rounds": 19,
        "request_rounds": 19,
        "burst_tokens": 19,
        "stock_steps": 1,
        "fallbacks": {},
        "step_kinds": {"PREFILL": 1, "SCORE_DECODE": 19, "FIRST_PROPOSAL": 19},
        "proposed": 0,
        "accepted": 0,
    }


def test_a_small_batch_waits_for_no_recording(llama):
    with (
        patch("vllm_plugin_zero.executor.recordings._AHEAD_SECONDS", float("inf")),
        Engine(llama, max_num_seqs=4) as zero,
        patch.object(zero.runner.zero_device, "record") as record,
    ):
        for top_k in (0, 5):  # The batch shrinks through every size.
            params = [greedy(20 * n, temperature=1, top_k=top_k) for n in range(1, 5)]
            zero.generate([[5, 6]] * 4, params)
            assert zero.stats["bursts"] >= 4
        record.assert_not_called()


@pytest.mark.parametrize(
    ("options", "recorded", "helper"),
    [
        ({}, True, True),
        ({"enforce_eager": True}, False, True),
        ({"env": {"VLLM_ZERO_NO_THREAD": "yes"}}, True, False),
        ({"env": {"VLLM_ZERO_MAX_ROUNDS": "3"}}, True, True),
        ({"env": {"VLLM_ZERO_BURST_MS": "10"}}, True, True),
        ({"async_scheduling_depth": 4}, True, True),
    ],
    ids=["default", "eager", "no-thread", "max-rounds", "budget", "deep-queue"],
)
def test_modes(llama, stock, options, recorded, helper):
    params = [greedy(40, seed=i, **sampling) for i, sampling in enumerate(SAMPLING)]
    before = set(threading.enumerate())
    with Engine(llama, **options) as zero:
        assert_same_and_bursting(zero, stock, PROMPTS, params)
        recordings = zero.runner.executor.recordings.by_shape
        forwards, known = [], len(recordings)
        zero.runner.model.register_forward_hook(lambda *args: forwards.append(1))
        assert_same_and_bursting(zero, stock, PROMPTS, params)
        python_steps = zero.stats["stock_steps"] + (
            0 if recorded else zero.stats["rounds"]
        )
        # The clock chooses the drafts, so the second run may need a new recording.
        assert len(forwards) <= python_steps + len(recordings) - known
        assert recorded or len(forwards) == python_steps
        started = set(threading.enumerate()) - before
        helpers = [t for t in started if t.name.startswith("zero-helper")]
        assert bool(helpers) == helper
    assert not any(thread.is_alive() for thread in helpers)
