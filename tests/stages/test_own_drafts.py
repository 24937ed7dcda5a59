"""Without a speculative config, rounds draft from the text and yield the same tokens."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle
from unittest.mock import patch

import pytest
from PIL import Image
from vllm.distributed import destroy_model_parallel
from vllm.platforms import current_platform

from tests import faults
from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.engines import MAX_MODEL_LEN, Engine, greedy
from tests.families.shapes import FAMILIES, IMAGES
from tests.families.test_families import PIXELS
from tests.forks import CONTEXT
from tests.models import byte_tokenizer, random_prompts, save_model, save_tape
from tests.structures import structured
from vllm_plugin_zero.engine.messages import get_plan

CUDA = current_platform.is_cuda()
pytestmark = [pytest.mark.gpu] * CUDA
start = partial(cuda_engine, drafts=True, **UNCOMPILED) if CUDA else Engine
FEW = {"allowed_token_ids": [7, 8, 9]}  # So that some drafts are right.
PROMPTS = random_prompts([3, 15, 30])
SHARED = {"VLLM_ZERO_SHARED_DRAFTS": "1"}


def noise(seed, max_tokens=25):
    """An answer that no text predicts but the same answer."""
    return greedy(max_tokens, temperature=2, seed=seed)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    # vLLM caches a folder's tokenizer, to which other tests add tokens.
    llama = save_model(tmp_path_factory.mktemp("own_drafts"), "llama")
    reasoning = {"reasoning_start_str": "<", "reasoning_end_str": "!>"}
    with start(llama, reasoning_config=reasoning, disable_log_stats=False) as engine:
        yield engine


@pytest.fixture(scope="module")
def sharing(llama):
    with start(llama, env=SHARED) as engine, engine.bursts_of(2, 7):
        yield engine


def assert_plain_decoding(engine, prompts, params, drafts):
    with engine.stock_steps():
        expected = engine.outputs(prompts, params)
    with engine.bursts_of(3, 0):
        plain = engine.outputs(prompts, params)
    with engine.bursts_of(3, drafts):
        outputs = engine.outputs(prompts, params)
    stats = engine.stats
    assert stats["accepted"] > 0 and stats["fallbacks"] == {}
    assert stats["request_rounds"] < stats["burst_tokens"]
    for three in zip(outputs, plain, expected, strict=True):
        ours, without_drafts, stock = (output.outputs[0] for output in three)
        assert (ours.token_ids, ours.stop_reason) == (stock.token_ids, stock.stop_reason)
        if CUDA:
            assert ours.cumulative_logprob == pytest.approx(
                stock.cumulative_logprob, abs=0.1
            )
        else:
            assert ours.logprobs == without_drafts.logprobs  # To the bit.
    engine.assert_idle()
    engine.llm.reset_prefix_cache()


def test_vllm_is_told_of_no_speculation(engine):
    assert engine.runner.drafts_blocker is None
    assert engine.runner.vllm_config.speculative_config is None
    assert engine.scheduler.num_lookahead_tokens == 0


@pytest.mark.parametrize("drafts", [7, 3, 1, "chosen"])
def test_greedy_and_seeded_requests_beside_each_other(engine, drafts):
    params = [
        greedy(30, logprobs=2, **FEW),
        greedy(30, temperature=1, seed=1, top_p=0.9, logprobs=0, **FEW),
        greedy(30, logit_bias={7: 100}),
    ]
    assert_plain_decoding(engine, PROMPTS, params, drafts)


@pytest.mark.parametrize(
    "options",
    [
        {"frequency_penalty": 2, "logit_bias": {7: 30}},
        {"bad_words": ["aaaaaa"], "logit_bias": {"a": 100}},
        {"min_tokens": 13, "stop_token_ids": [8], "logit_bias": {7: 50, 8: 100}},
        {"logit_bias": {7: 100}, "extra_args": {"stop_token_sequences": [[7] * 13]}},
        {"thinking_token_budget": 12, "logit_bias": {7: 100}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_ends_a_run_of_right_drafts(engine, options):
    encode = partial(engine.llm.get_tokenizer().encode, add_special_tokens=False)
    bias = options["logit_bias"].items()
    bias = {encode(k)[0] if isinstance(k, str) else k: value for k, value in bias}
    params = greedy(24, logprobs=0, **options | {"logit_bias": bias})
    assert_plain_decoding(engine, [encode("hi<")], params, 7)


@pytest.mark.parametrize("backend", ["xgrammar", "guidance", "outlines"])
def test_a_grammars_fixed_text_serves_as_drafts(engine, backend, capfd):
    """No earlier text predicts these letters."""
    params = greedy(40, temperature=1, seed=2, ignore_eos=False, logprobs=0)
    params.structured_outputs = structured("regex")["structured_outputs"]
    params.structured_outputs.regex = "[ab]{6}cdefghijklmnopqr[st]{4}"
    config = engine.runner.vllm_config.structured_outputs_config
    with patch.object(config, "backend", backend):
        assert_plain_decoding(engine, PROMPTS[2:], params, 7)
    if backend != "outlines":  # It does not tell which text is fixed.
        assert engine.stats["accepted"] >= 12
    assert not capfd.readouterr().err


def test_an_answer_up_to_the_models_length(engine):
    prompts = random_prompts([MAX_MODEL_LEN - 37, 5])
    assert_plain_decoding(engine, prompts, greedy(60, logit_bias={7: 100}), 7)


def test_bookings_stay_upper_bounds_near_the_models_length(engine):
    """Rejected drafts free room for a wide round, which a plain burst may have used."""
    [prompt], widths = random_prompts([MAX_MODEL_LEN - 40]), cycle([7, 0, 3])
    in_flight, launch = [], engine.runner.executor.launch

    def noting(request_ids, rounds, drafts, choice):
        [request] = engine.scheduler.running
        in_flight.append(request.num_computed_tokens)
        assert request.num_in_flight_tokens >= rounds * (drafts + 1)
        return launch(request_ids, rounds, drafts, choice)

    with (
        engine.bursts_of(16, lambda: next(widths)),
        patch.object(engine.runner.executor, "launch", noting),
    ):
        [answer] = engine.generate([prompt], noise(7, 40))
    assert len(answer.tokens) == 40 and max(in_flight) < MAX_MODEL_LEN
    assert len(in_flight) > 2


def test_the_series_show_the_drafts(engine):
    def series():
        engine.drain()
        values = {m.name: getattr(m, "value", 0) for m in engine.llm.get_metrics()}
        return [values[f"vllm:zero_{name}"] for name in names]

    names = "proposed", "accepted", "request_rounds"
    with engine.bursts_of(4, 7):
        before = series()
        engine.generate([[7] * 9], greedy(33, logit_bias={7: 100}))
        counted = [b - a for a, b in zip(before, series(), strict=True)]
    assert counted == [engine.stats[name] for name in names] == [28, 28, 4]
    assert engine.stats["step_kinds"] == {
        "PREFILL": 1,
        "FIRST_PROPOSAL": 4,
        "SCORE_DECODE": 4,
    }


@pytest.mark.gpu
def test_a_lone_request_always_gets_the_same_rounds(engine):
    """On a GPU the rounding depends on a round's width, which no clock may choose."""
    [prompt], schedule = random_prompts([MAX_MODEL_LEN - 60]), engine.scheduler.schedule

    def noting(*args):
        if (plan := get_plan(step := schedule(*args))).rounds:
            widths.append(plan.drafts)
        return step

    runs = []
    for rounds in (1, 2, 16):
        widths = []
        with (
            engine.bursts_of(rounds, "chosen"),
            patch.object(engine.scheduler, "schedule", noting),
        ):
            [answer] = engine.generate([prompt], greedy(60, **FEW))
        assert widths == sorted(widths, reverse=True) and widths[0] == 7
        runs.append((answer, engine.stats["proposed"], engine.stats["accepted"]))
    assert runs[0] == runs[1] == runs[2] and runs[0][2] > 0


def backend(name, **more):
    return {"attention_backend": name, **more}


# FlashAttention 3 is the mock's default. Mistral has a sliding window.
SET_UPS = [
    ("Mistral", backend("FLASH_ATTN", attention_config={"flash_attn_version": 2})),
    ("Gemma 3", backend("TRITON_ATTN")),
    ("Qwen3-VL", {"limit_mm_per_prompt": {"video": 0}}),
    ("DeepSeek-V3", backend("FLASH_ATTN_MLA", max_num_seqs=16)),
    ("DeepSeek-V3", backend("TRITON_MLA", max_num_seqs=16)),
]
if not CUDA:
    SET_UPS = [("Gemma 3", {}), ("Qwen3-MoE", {"quantization": "zero_int8"})]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "options"), SET_UPS, ids=[s[0] for s in SET_UPS])
def test_windows_images_experts_and_backends(tmp_path, family, options):
    options = options | {"max_num_batched_tokens": 256, "dtype": "bfloat16"}
    if CUDA:
        sizes = {"decode_cudagraph_capture_request_sizes": [2, 16]}
        options["compilation_config"] = UNCOMPILED["compilation_config"] | sizes
    destroy_model_parallel()  # The groups of a dense engine have none for experts.
    with start(FAMILIES[family](tmp_path), **options) as engine:
        assert engine.runner.drafts_blocker is None
        prompts = PROMPTS[1:]
        if family in IMAGES:
            picture = {"image": Image.fromarray(PIXELS)}
            text = f"see {IMAGES[family]} here"
            prompts[0] = {"prompt": text, "multi_modal_data": picture}
        assert_plain_decoding(engine, prompts, greedy(20, logprobs=0, **FEW), 7)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("fault", "reason", "cause"),
    [
        (faults.later_positions_wrong, "their self-check failed", "a stock step chose"),
        (faults.no_drafts_made, "their self-check failed", "accepted none"),
        (faults.host_read_with_drafts, "recording them failed", ""),
    ],
)
def test_a_fault_with_drafts_leaves_plain_bursts(
    llama, stock, zero_log, fault, reason, cause
):
    with fault(), Engine(llama, max_num_seqs=3) as engine:
        params = greedy(20, **FEW)
        assert engine.generate(PROMPTS, params) == stock.generate(PROMPTS, params)
    assert (engine.stats["burst_tokens"], engine.stats["proposed"]) == (57, 0)
    assert f"no drafts ({reason})" in zero_log.text and cause in zero_log.text


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("env", "says"),
    [
        ({}, "up to 7 drafts from a request's own text,"),
        ({"VLLM_ZERO_STOCK_DRAFTS": "1"}, "no drafts (VLLM_ZERO_STOCK_DRAFTS)"),
    ],
)
def test_the_start_up_line(llama, stock, zero_log, env, says):
    with Engine(llama, env=env, max_num_seqs=1) as engine, engine.bursts_of(4, 7):
        engine.generate([[7] * 9], greedy(20, logit_bias={7: 100}))
    assert says in zero_log.text and engine.stats["burst_tokens"] == 19
    assert (engine.stats["proposed"] > 0) == (not env)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("speculation", "fewest"),
    [(None, 13), ({"method": "ngram", "num_speculative_tokens": 2}, 35)],
    ids=["own", "ngram"],
)
def test_a_copy_after_prose_gets_drafts_at_once(tmp_path, speculation, fewest):
    """Prose takes plain rounds, since each draft is made to cost a fifth of one."""
    document, prose = [*range(3, 99)], [*range(100, 220)]
    tape = document + prose + document
    model = save_tape(tmp_path, byte_tokenizer(), tape, n_positions=512)
    engine = Engine(model, speculative_config=speculation, max_model_len=512)
    with engine, engine.drafts_costing(1 / 5):
        [answer] = engine.generate([document], greedy(216))
    assert answer.tokens == prose + document
    assert fewest <= engine.stats["rounds"] - 119 <= fewest + 4
    assert engine.stats["proposed"] - engine.stats["accepted"] < 20


def on_two_ranks(model, params):
    env = SHARED | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
    engine = Engine(model, env=env, bursts=False, tensor_parallel_size=2)
    with engine, engine.drafts_costing(1 / 20):
        return engine.generate(PROMPTS, params), engine.stats


@pytest.mark.slow
@pytest.mark.cpu
def test_tensor_parallel_ranks_draft_alike(llama, stock):
    with ProcessPoolExecutor(1, CONTEXT) as pool:
        answers, stats = pool.submit(on_two_ranks, llama, greedy(40, **FEW)).result()
    assert answers == stock.generate(PROMPTS, greedy(40, **FEW))
    assert stats["proposed"] > stats["accepted"] > 0


def accepted_again(engine, seed, first_salt=None, second_salt=None):
    """How many more drafts a request accepts than one that gave its answer before."""
    answers = []
    for salt in (first_salt, second_salt):
        request = {"prompt_token_ids": [5, 6]} | ({"cache_salt": salt} if salt else {})
        with engine.counting():
            [output] = engine.llm.generate(request, noise(seed), use_tqdm=False)
        answers.append((output.outputs[0].token_ids, engine.stats["accepted"]))
    assert answers[0][0] == answers[1][0] and engine.stats["bursts"] > 0
    return answers[1][1] - answers[0][1]


def test_by_default_no_request_drafts_from_another(engine):
    with engine.bursts_of(2, 7):
        assert accepted_again(engine, 0) == 0


@pytest.mark.parametrize(
    ("seed", "first", "second"),
    [(1, None, None), (2, "a", "a"), (3, "b", "c"), (4, "d", None)],
)
def test_answers_are_shared_only_under_one_salt(sharing, seed, first, second):
    more = accepted_again(sharing, seed, first, second)
    assert more >= 15 if first == second else more <= 1  # By chance.


def test_a_running_answer_is_shared(sharing):
    front, prompt = sharing.llm.llm_engine, {"prompt_token_ids": [5, 6]}
    front.add_request("ahead", prompt, noise(5, 100))
    [ahead] = sharing.scheduler.requests.values()
    while ahead.num_output_tokens < 20:
        front.step()
    with sharing.counting():
        front.add_request("behind", prompt, noise(5, 18))
        while not any(o.request_id == "behind" and o.finished for o in front.step()):
            pass
    assert not ahead.is_finished() and sharing.stats["accepted"] >= 12
    front.abort_request(["ahead"])
    sharing.assert_idle()
