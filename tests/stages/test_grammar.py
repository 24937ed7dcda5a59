"""Structured requests stay in the burst, and get what stock steps give them."""

import random
import threading
import time
from concurrent.futures import wait
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
from vllm.platforms import current_platform
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.common import byte_tokenizer
from tests import models
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.e2e import traffic
from tests.e2e.options import assert_same_output
from tests.engines import Answer, Engine, greedy
from tests.structures import STRUCTURES, assert_valid, structured
from vllm_plugin_zero.stages.grammar import mask_threads, xgrammar_batch
from vllm_plugin_zero.stages.grammar.forced_text import ForcedText
from vllm_plugin_zero.stages.grammar.matchers import Matchers
from vllm_plugin_zero.worker import ranks

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
# In 16 bits, logprobs often tie.
start = partial(cuda_engine, **UNCOMPILED, dtype="float32") if CUDA else Engine
PROMPTS = [
    byte_tokenizer().encode(text) for text in ("Hey:", "An answer", "Fill in the form.")
]
K = 4
NGRAM = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 3}
SAMPLING = [
    {"logprobs": 3},
    {"temperature": 1.2, "seed": 1, "top_k": 6, "top_p": 0.9, "n": 2},
    {"temperature": 0.8, "seed": 2, "repetition_penalty": 1.4, "min_tokens": 9},
]
ENGINES = {
    "xgrammar": {},
    "guidance, sync, no thread": {
        "backend": "guidance",
        "async_scheduling": False,
        "env": {"VLLM_ZERO_NO_THREAD": "1"},
    },
    "ngram": {"speculative_config": NGRAM | {"num_speculative_tokens": K}},
    "ngram, guidance, sync": {
        "backend": "guidance",
        "async_scheduling": False,
        "speculative_config": NGRAM | {"num_speculative_tokens": K},
    },
}


@pytest.fixture(scope="module", params=list(ENGINES)[: 3 if CUDA else None])
def engine(request, llama):
    options = dict(ENGINES[request.param])
    grammars = {
        "backend": options.pop("backend", "xgrammar"),
        "disable_any_whitespace": True,  # Or a random model would write little else.
    }
    with start(llama, structured_outputs_config=grammars, **options) as engine:
        engine.backend = grammars["backend"]
        engine.drafts = K if "speculative_config" in options else None
        yield engine


def check(engine, prompts, params, rounds=5):
    with engine.stock_steps():
        expected = engine.outputs(prompts, params)
    with engine.bursts_of(rounds, engine.drafts):
        outputs = engine.outputs(prompts, params)
    for ours, theirs in zip(outputs, expected, strict=True):
        assert_same_output(ours, theirs, params)
    assert engine.stats["fallbacks"] == {}
    assert engine.stats["burst_tokens"] > 0
    engine.assert_idle()
    return outputs


@pytest.mark.parametrize("name", ["regex"] if CUDA else STRUCTURES)
def test_each_kind_of_structure(engine, name):
    if (name, engine.backend) == ("structural_tag", "guidance"):
        pytest.skip("guidance takes only the older format of tags")
    most = 30 if name == "json_object" else 80
    params = [greedy(most, **structured(name), **options) for options in SAMPLING]
    outputs = check(engine, PROMPTS, params)
    for completion in (c for output in outputs[:2] for c in output.outputs):
        if name != "json_object" or completion.finish_reason == "stop":
            assert_valid(name, completion)


def test_plain_requests_burst_beside_one_that_is_cut_short(engine):
    params = [greedy(30), greedy(13, **structured("json")), greedy(25, temperature=0)]
    outputs = check(engine, PROMPTS, params, rounds=16)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [30, 13, 25]
    assert engine.stats["burst_tokens"] >= 60


@pytest.mark.parametrize("costly", [False, True])
def test_threads_share_only_costly_masks(engine, costly):
    threads, fill = set(), Matchers.fill_all

    def noting(*args):
        threads.add(threading.current_thread().name)
        time.sleep(2e-3)  # Or one thread might claim every request.
        fill(*args)

    params = [greedy(20, **structured(name)) for name in ("json", "regex", "choice")]
    with (
        patch.object(engine.runner.executor.device, "host_threads", 2),
        patch.object(mask_threads, "COSTLY_MASK_SECONDS", 0 if costly else 60),
        patch.object(Matchers, "fill_all", noting),
    ):
        check(engine, PROMPTS, params)
    assert (len(threads) > 1) == costly


def test_batched_masks_are_those_of_vllms_manager(engine):
    if engine.backend != "xgrammar":
        pytest.skip("guidance is not batched")
    fill, batch_sizes = Matchers.fill_all, []

    def compared(matchers, work):
        work = [*work]
        fill(matchers, work)
        for matcher, drafts, row in work:
            name, masks = matcher.request.request_id, matchers._masks[row:]
            ours = masks[: len(drafts) + 1].clone()
            matchers._filler(row).grammar_bitmask(
                {name: matcher.request}, [name], {name: drafts}
            )
            assert masks[: len(ours)].equal(ours)

    def counted(masks, matchers, *args):
        batch_sizes.append(len(matchers))
        batched(masks, matchers, *args)

    batched = xgrammar_batch.fill
    # The last request goes on after its grammar has ended.
    params = [greedy(40, **structured(name)) for name in ("json", "json", "regex")]
    params.append(greedy(20, **structured("choice") | {"ignore_eos": True}))
    with (
        patch.object(Matchers, "fill_all", compared),
        patch.object(xgrammar_batch, "fill", counted),
        patch.object(mask_threads, "COSTLY_MASK_SECONDS", 60),
    ):
        check(engine, [*PROMPTS, [9]], params)
    assert max(batch_sizes) > 1


def test_a_grammar_fails_within_a_burst(engine):
    only = byte_tokenizer().encode("abcdefgh")
    late_failure = StructuredOutputsParams(regex="[a-h]{11}[0-9]")
    failing = greedy(30, allowed_token_ids=only, structured_outputs=late_failure)
    params = [greedy(30, **structured("regex")), failing]
    _, output = check(engine, PROMPTS[:2], params, rounds=8)
    assert output.outputs[0].finish_reason == "error"


def test_a_grammar_that_fails_ends_its_request_alone(engine):
    # The second character must be a digit, and none is allowed.
    only = byte_tokenizer().encode("abcdefghijklmnopqrstuvwxyz(")
    failing = greedy(30, allowed_token_ids=only, **structured("grammar"))
    params = [failing, greedy(30, **structured("regex")), greedy(30)]
    outputs = check(engine, PROMPTS, params, rounds=8)
    reasons = [output.outputs[0].finish_reason for output in outputs]
    assert reasons == ["error", "stop", "length"]


@pytest.mark.parametrize("seed", range(1 if CUDA else 4))
def test_arrivals_aborts_and_preemptions(engine, seed):
    rng = random.Random(seed)
    requests = [
        {
            "prompt": prompt,
            "params": greedy(60, **structured(rng.choice(["json", "regex"]))),
            "arrives": rng.randrange(10),
            "aborted_after": rng.choice([None, None, 3]),
        }
        for prompt in PROMPTS
    ]
    long = StructuredOutputsParams(regex="([a-z][0-9]){35}")
    requests[0] |= {"params": greedy(70, structured_outputs=long), "aborted_after": None}
    # This one forces a long run of stock steps, after which the worker must catch up.
    stock_only = {"prompt": [9], "params": greedy(36, logprobs=21), "arrives": 5}
    requests += [stock_only | {"aborted_after": None}] * (seed % 2 == 0)
    with engine.stock_steps():
        expected = engine.generate(
            [r["prompt"] for r in requests], [r["params"] for r in requests]
        )
    with engine.bursts_of(3, engine.drafts), engine.counting():
        answers = traffic.play(engine, requests, {rng.randrange(3, 14)})
    traffic.assert_nothing_lost(requests, answers, expected)
    assert engine.stats["burst_tokens"] > 0
    engine.assert_idle()


def test_fixed_text_is_drafted(engine):
    if not engine.drafts:
        pytest.skip("needs speculation")
    [output] = check(engine, PROMPTS[:1], greedy(80, **structured("json")), rounds=1)
    assert engine.stats["rounds"] < 0.5 * len(output.outputs[0].token_ids)
    assert engine.stats["accepted"] > 20


def test_a_gpu_waits_for_fixed_text_only_if_half_of_the_batch_gains(engine):
    if not engine.drafts:
        pytest.skip("needs speculation")
    params = [greedy(20, **structured("json")), greedy(90), greedy(90)]
    with patch.object(ForcedText, "of", side_effect=ForcedText.of, autospec=True) as read:
        check(engine, PROMPTS, params, rounds=1)
    assert read.called != CUDA


@pytest.mark.parametrize(
    ("grammar", "text"),
    [('root ::= "a" root', "a" * 30), ('root ::= ("ab "){70000}', "ab " * 10)],
    ids=["endless", "long"],
)
def test_forced_text_is_read_only_as_far_as_the_drafts_reach(engine, grammar, text):
    if not engine.drafts or engine.backend != "xgrammar":
        pytest.skip("needs speculation, and a backend that does not read it all itself")
    of, lengths = ForcedText.of, []

    def measured(*args):
        lengths.append(len(forced := of(*args)))
        return forced

    params = greedy(30, structured_outputs=StructuredOutputsParams(grammar=grammar))
    with patch.object(ForcedText, "of", measured):
        [output] = check(engine, PROMPTS[:1], params)
    assert output.outputs[0].text == text
    assert set(lengths) == {K}
    assert engine.stats["rounds"] <= 10


def test_ever_new_grammars_do_not_fill_xgrammars_cache(engine):
    if engine.backend != "xgrammar":
        pytest.skip("guidance keeps no compiled grammars")
    sizes, letters = [], "abcdefghijkl"
    with (
        patch("vllm_plugin_zero.stages.grammar.matchers._NEW_GRAMMARS", 3),
        # As an engine core in a process of its own does.
        patch.object(engine.core.vllm_config, "instance_id", "renewed"),
        engine.counting(),
    ):
        for letter in letters * 2:
            structure = StructuredOutputsParams(regex=letter + "[0-9]{9}")
            params = greedy(4, structured_outputs=structure)
            [answer] = engine.generate(PROMPTS[:1], params)
            assert byte_tokenizer().decode(answer.tokens[:1]) == letter
            [backend] = engine.scheduler.structured_output_manager.backends.values()
            sizes.append(backend.compiler.get_cache_size_bytes())
    assert engine.stats["burst_tokens"] > 0
    emptied = [later < earlier for earlier, later in pairwise(sizes)]
    assert sum(emptied[: len(letters)]) >= 2
    assert not any(emptied[len(letters) :])  # Grammars that recur stay compiled.


def test_a_slow_grammar_ends_its_burst_early(engine):
    params = [greedy(20, **structured("json")), greedy(20)]
    with patch.object(engine.runner.executor, "guided_seconds", 1e-9):
        check(engine, PROMPTS[:2], params, rounds=8)
        with engine.bursts_of(8, engine.drafts):
            engine.generate(PROMPTS[:1], params[0])
    assert engine.stats["rounds"] <= engine.stats["bursts"]


@pytest.mark.slow
def test_more_structured_requests_than_vllm_masks_on_one_thread(llama):
    sizes = {"max_num_seqs": 136, "max_num_batched_tokens": 256, "max_model_len": 16}
    if CUDA:
        graphs = {"decode_cudagraph_capture_request_sizes": [136]}
        sizes["compilation_config"] = UNCOMPILED["compilation_config"] | graphs
    # Some finish early, and vLLM then fills their rows itself.
    choice = StructuredOutputsParams(choice=["a", "bcde"])
    params = [greedy(6, structured_outputs=choice, ignore_eos=False)] * 130
    fill, rows = Matchers.fill_all, set()

    def counted(matchers, work):
        work = [*work]
        rows.update(row for _, _, row in work)
        fill(matchers, work)

    with start(llama, **sizes) as engine, engine.bursts_of(4):
        scheduler, front = engine.scheduler, engine.llm.llm_engine
        for index, each in enumerate(params):
            front.add_request(str(index), {"prompt_token_ids": [3 + index % 80]}, each)
        # Make them one batch, however their grammars' compiling goes.
        while any(not r.structured_output_request.grammar for r in scheduler.waiting):
            time.sleep(0.01)
        take, texts = engine.runner._notes._take_prepared, []

        def once_all_are_ready(patience):
            wait(engine.runner._notes.preparing.values())
            return take(patience)

        with (
            patch.object(Matchers, "fill_all", counted),
            patch.object(engine.runner._notes, "_take_prepared", once_all_are_ready),
        ):
            while front.has_unfinished_requests():
                texts += [o.outputs[0].text for o in front.step() if o.finished]
    assert len(rows) == len(texts) == 130
    assert set(texts) == {"a", "bcde"}


def test_ranks_agree_on_all_grammars_in_one_collective(engine):
    compiled, counts = threading.Event(), []
    front, gather = engine.llm.llm_engine, ranks.gather
    with (
        compiling(lambda: compiled.wait(20)),
        engine.bursts_of(1),
        patch.object(ranks, "gather", autospec=True) as spy,
    ):
        spy.side_effect = gather
        for name in "abc":
            params = greedy(5, **structured("regex"))
            front.add_request(name, {"prompt_token_ids": PROMPTS[0]}, params)
        while len(engine.scheduler.running) < 3:
            front.step()
        for _ in range(4):
            spy.reset_mock()
            front.step()
            counts.append(spy.call_count)
        compiled.set()
        while front.has_unfinished_requests():
            front.step()
    assert max(counts) == 1


@contextmanager
def compiling(before):
    """Call `before` as the worker starts on a grammar."""
    original = Matchers._compile
    with patch.object(Matchers, "_compile", lambda *args: (before(), original(*args))[1]):
        yield


def test_a_grammar_that_is_still_compiling_holds_nobody_up(engine):
    params = [greedy(80, **structured("json")), greedy(60)]
    with engine.stock_steps():
        expected = engine.generate(PROMPTS[:2], params)
    front, compiled, answers = engine.llm.llm_engine, threading.Event(), {}
    with engine.bursts_of(16), compiling(lambda: compiled.wait(20)), engine.counting():
        front.add_request("0", {"prompt_token_ids": PROMPTS[0]}, params[0])
        while not engine.scheduler.running:
            front.step()
        front.add_request("1", {"prompt_token_ids": PROMPTS[1]}, params[1])
        while front.has_unfinished_requests():
            for output in front.step():
                answers[output.request_id] = Answer.of(output.outputs[0])
                if output.finished and output.request_id == "1":
                    assert engine.scheduler.running[0].num_output_tokens < 5
                    compiled.set()
    assert [answers["0"], answers["1"]] == expected
    assert engine.stats["fallbacks"] == {}
    assert engine.stats["burst_tokens"] > 90


def test_a_grammar_that_fails_only_in_the_worker_takes_stock_steps(engine):
    params = greedy(80, **structured("regex"))
    with engine.stock_steps():
        expected = engine.generate(PROMPTS[:1], params)
    with compiling(lambda: 1 / 0):
        assert engine.generate(PROMPTS[:1], params) == expected
    assert list(engine.stats["fallbacks"]) == ["grammar failed in worker"]
    engine.assert_idle()


def test_the_grammar_starts_where_the_reasoning_ends(tmp_path):
    model = models.save_model(tmp_path, "llama", vocab_size=258)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save_pretrained(tmp_path)
    prompts = [tokenizer.encode(f"{text}<think>") for text in ("a", "bc", "def")]
    with start(model, reasoning_parser="deepseek_r1") as engine:
        engine.drafts = None
        params = [
            greedy(50, thinking_token_budget=n, **structured("regex")) for n in (2, 7, 11)
        ]
        for output in check(engine, prompts, params, rounds=8):
            thought, answer = output.outputs[0].text.split("</think>")
            assert thought
            assert STRUCTURES["regex"][1](answer)
