"""A real model behind each frontend of `vllm serve`, asked by the `openai` client."""

import json
import re
import time
from pathlib import Path

import jsonschema
import openai
import pytest
import torch
import transformers

from benchmarks.common import SMALL, download
from benchmarks.server import FRONTENDS
from tests.engines import Engine, greedy
from tests.forks import serve

MESSAGES = [{"role": "user", "content": "Name the capital of France in one sentence."}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Zürich"]}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}
TOOL = {"name": "visit", "parameters": CITY, "strict": True}
# The Rust frontend exports none of the plugin's series.
behind_python = pytest.mark.parametrize("server", ["python"], indirect=True)


@pytest.fixture(scope="module", params=FRONTENDS)
def server(request, tmp_path_factory):
    # Without a time budget, even a slow machine runs long bursts.
    folder = tmp_path_factory.mktemp("serve")
    flags = "--dtype float32 --enable-auto-tool-choice --tool-call-parser hermes"
    flags += " --max-logprobs 21"
    env = FRONTENDS[request.param] | {"VLLM_ZERO_BURST_MS": "0"}
    env["VLLM_LOG_STATS_INTERVAL"] = "1"
    with serve(download(SMALL), folder, *flags.split(), **env) as running:
        yield running


@pytest.fixture(scope="module")
def reference():
    """The tokens and text that transformers answers, ending in EOS."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(SMALL))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        download(SMALL), dtype=torch.float32
    )
    inputs = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    output = model.generate(**inputs, do_sample=False, max_new_tokens=60)
    tokens = output[0, inputs["input_ids"].shape[1] :].tolist()
    assert tokens[-1] == tokenizer.eos_token_id
    return tokens, tokenizer.decode(tokens, skip_special_tokens=True)


def chat(server, **options):
    return server.client.chat.completions.create(
        model=server.model, messages=MESSAGES, temperature=0, max_tokens=60, **options
    )


def test_the_answer_is_that_of_transformers(server, reference):
    tokens, text = reference
    before = server.stats()["burst_tokens"]
    reply = chat(server)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        text,
        "stop",
    )
    assert reply.usage.completion_tokens == len(tokens)
    assert server.stats()["burst_tokens"] - before == len(tokens) - 1


def test_the_streamed_answer_is_the_same(server, reference):
    choices = [chunk.choices[0] for chunk in chat(server, stream=True)]
    assert "".join(choice.delta.content or "" for choice in choices) == reference[1]
    assert choices[-1].finish_reason == "stop"


def structured_answer(server, stream, **options):
    """The content and the first call's arguments, all of it decoded in bursts."""
    before = server.stats()
    reply = chat(server, stream=stream, **options)
    parts = [c.choices[0].delta for c in reply] if stream else [reply.choices[0].message]
    after = server.stats()
    assert after["burst_tokens"] - before["burst_tokens"] >= 5
    assert after["fallbacks"] == before["fallbacks"]
    calls = [c for part in parts for c in part.tool_calls or ()]
    calls = [c for c in calls if c.index == 0] if stream else calls[:1]
    return (
        "".join(part.content or "" for part in parts),
        "".join(call.function.arguments or "" for call in calls),
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_json_schema(server, stream):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    content, _ = structured_answer(server, stream, response_format=form)
    jsonschema.validate(json.loads(content), CITY)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "choice",
    ["auto", "required", {"type": "function", "function": {"name": "visit"}}],
    ids=["auto", "required", "named"],
)
def test_a_strict_tool(server, reference, choice, stream):
    tools = [{"type": "function", "function": TOOL}]
    content, arguments = structured_answer(
        server, stream, tools=tools, tool_choice=choice
    )
    if choice == "auto":  # The model's template shows it no tools.
        assert (content, arguments) == (reference[1], "")
    else:
        jsonschema.validate(json.loads(arguments), CITY)


def test_stop_sequences_over_http(server, reference):
    sequences = json.dumps([reference[0][2:4]])
    reply = chat(server, extra_body={"vllm_xargs": {"stop_token_sequences": sequences}})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (4, "stop")


def refusal(server, create, stream, **options):
    """The error that a bad request gets. Rust starts a stream before it knows of one."""
    may_start = stream and server.rust
    with pytest.raises(openai.APIError if may_start else openai.BadRequestError) as error:
        reply = create(model=server.model, stream=stream, **options)
        if may_start:
            list(reply)
    assert error.value.body["code"] == 400
    return error.value.body


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("value", ["[[1,", "[[-1]]", "[[49152]]", "[[]]", 7, [1, 2]])
def test_a_malformed_stop_sequence_is_http_400(server, value, stream):
    body = {"vllm_xargs": {"stop_token_sequences": value}}
    create = server.client.chat.completions.create
    error = refusal(server, create, stream, messages=MESSAGES, extra_body=body)
    assert error["message"].startswith("stop_token_sequences")
    assert len(server.greedy([[5]], 2)[0]) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "1024"),
        ({"allowed_token_ids": list(range(1025))}, "1024"),
        ({"stop_token_ids": list(range(10, 138)), "min_tokens": 1}, "128"),
        # vLLM 0.36 and the Rust frontend have limits of their own.
        ({"top_k": 2**70}, rf"2\*\*64 - 1|{2**63 - 1}|expected [iu]\d\d"),
        ({"bad_words": ["a b " * 600]}, "1024"),  # One of vLLM's own checks.
    ],
)
def test_a_request_beyond_a_limit_is_http_400(server, body, limit, stream):
    client, field = server.client, next(iter(body))
    for create, prompt in (
        (client.chat.completions.create, {"messages": MESSAGES}),
        (client.completions.create, {"prompt": "Paris is"}),
    ):
        error = refusal(server, create, stream, extra_body=body, **prompt)
        assert re.search(limit, error["message"])
        if server.rust and error["param"] is None:  # The engine sends only a message.
            assert field in error["message"]
        else:
            assert error["param"].removeprefix("body.") == field
    assert len(server.greedy([[5]], 2)[0]) == 2


@pytest.mark.parametrize("stream", [False, True])
def test_the_responses_api_refuses_alike(server, stream):
    def respond(top_k):
        return server.client.responses.create(
            model=server.model,
            input="Hello",
            max_output_tokens=2,
            stream=stream,
            extra_body={"top_k": top_k},
        )

    with pytest.raises(openai.BadRequestError, match="top_k"):
        respond(2**70)
    reply = list(respond(1))[-1].response if stream else respond(1)
    assert reply.usage.output_tokens == 2


def test_the_log(server):
    log = server.log.read_text()
    assert log.count("bursts of up to 16 recorded rounds") == 1
    assert "Unknown vLLM environment variable" not in log
    assert "custom scheduler class" not in log
    assert log.count("/metrics cannot carry the vllm:zero_* series") == server.rust


def test_vllms_speculation_metrics_are_fed_round_by_round(llama, tmp_path):
    config = {"method": "draft_model", "model": llama, "num_speculative_tokens": 3}
    arguments = "--speculative-config", json.dumps(config)
    with serve(llama, tmp_path, *arguments, VLLM_ZERO_BURST_MS="0") as server:
        # A seed keeps the speculation length fixed, and top-k 1 the answer greedy.
        reply = server.client.completions.create(
            model=llama,
            prompt=[5, 6, 7],
            max_tokens=101,
            seed=1,
            extra_body={"ignore_eos": True, "top_k": 1},
        )
        assert reply.usage.completion_tokens == 101
        stats = server.stats()
        assert stats["bursts"] < 10
        assert stats["proposed"] == stats["accepted"] == 75
        assert server.metric("vllm:spec_decode_num_drafts_total") == 25
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") == 75
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") == 75
        by_position = "vllm:spec_decode_num_accepted_tokens_per_pos_total"
        assert server.metric(by_position, position="2") == 25
        assert server.metric("vllm:generation_tokens_total") == 101


@behind_python
def test_prometheus_series(server):
    chat(server)
    chat(server, logprobs=True, top_logprobs=21)
    stats = server.stats()
    deadline = time.monotonic() + 10  # The last, surplus step reports a little later.
    while server.metric("vllm:zero_bursts_total") != stats["bursts"]:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert server.metric("vllm:zero_rounds_total") == stats["rounds"] > stats["bursts"]
    assert server.metric("vllm:zero_device_seconds_total") > 0
    waited = server.metric("vllm:zero_host_wait_seconds_total") > 0
    assert (0 < server.metric("vllm:zero_host_wait_ratio") < 1) == waited
    [(reason, steps)] = stats["fallbacks"].items()
    assert server.metric("vllm:zero_fallbacks_total", reason=reason) == steps
    assert (
        server.metric("vllm:zero_tokens_total", source="burst") == stats["burst_tokens"]
    )
    assert server.metric("vllm:zero_tokens_total", source="stock") > steps
    assert server.metric("vllm:zero_burst_limits_total") == stats["bursts"]

    dashboard = (Path(__file__).parents[2] / "examples" / "grafana.json").read_text()
    assert all(
        name in server.fetch("/metrics") for name in re.findall(r"vllm:\w+", dashboard)
    )


def logged(server, figure):
    """The sum of one figure over all of the engine's lines so far."""
    return sum(map(float, re.findall(rf"{figure}: ([\d.]+)", server.log.read_text())))


def wait_until(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_the_log_says_whether_it_helps(server):
    for _ in range(2):
        chat(server, logprobs=True, top_logprobs=21)
    chat(server)
    line = (
        r"Engine 000: Tokens from bursts: [\d.]+%, Mean burst: [\d.]+ rounds, "
        r"Tokens in a pass: [\d.]+, "
        r"Most often limited by: [^,]+, Device waiting: [\d.]+% \([\d.]+ s\), "
        r"Rounds for each host step: [\d.]+, Tokens thrown away: \d+"
    )
    wait_until(lambda: re.search(line, server.log.read_text()))
    log = server.log.read_text()
    assert log.count("a decode step was no burst (more than 20 logprobs)") == 1


def test_tokens_in_flight_at_a_stop_string_are_thrown_away(server):
    """Those that the frontend cuts off count as delivered."""

    def generated():
        server.greedy([[5]], 1)  # It ends after any burst that was still in flight.
        time.sleep(1.5)  # For the line that covers that.
        delivered = server.metric("vllm:generation_tokens_total")
        return server.stats()["burst_tokens"], delivered, logged(server, "thrown away")

    chat(server)  # An engine's first burst has one round, and ends at the stop string.
    before = generated()
    chat(server, stop=["capital"], extra_body={"ignore_eos": True})
    made, delivered, thrown = (b - a for a, b in zip(before, generated(), strict=True))
    assert 0 < thrown <= 2 + made - delivered
    if not server.rust:
        series = server.metric("vllm:zero_discarded_tokens_total")
        assert series == logged(server, "thrown away")


@pytest.mark.slow
def test_two_api_servers_share_one_line_and_one_count(llama, tmp_path):
    env = {"VLLM_ZERO_BURST_MS": "0", "VLLM_LOG_STATS_INTERVAL": "1"}
    with serve(llama, tmp_path, "--api-server-count", "2", **env) as server:
        for _ in range(8):  # Each has a connection of its own, to either server.
            server.greedy([[5, 6]], 34)
        stats = server.stats()
        wait_until(lambda: server.metric("vllm:zero_rounds_total") == stats["rounds"])
        assert server.metric("vllm:zero_tokens_total") == 8 * 34
        assert server.metric("vllm:zero_steps_total", kind="stock") == 8
        assert server.metric("vllm:zero_steps_total", kind="burst") == stats["bursts"]
        time.sleep(1.5)
        lines = re.findall(r".*Tokens from bursts.*", server.log.read_text())
    assert lines and all(line.startswith("(EngineCore") for line in lines)
    assert max(float(re.search(r"host step: ([\d.]+)", line)[1]) for line in lines) > 5


def test_vllms_flop_counter_is_the_same_with_bursts(llama):
    totals = []
    for on in (False, True):
        with Engine(
            llama, on=on, disable_log_stats=False, enable_mfu_metrics=True
        ) as engine:
            engine.generate([[5, 6, 7], [8]], [greedy(40), greedy(25)])
            metrics = {
                m.name: getattr(m, "value", None) for m in engine.llm.get_metrics()
            }
        totals.append(
            {
                n: v
                for n, v in metrics.items()
                if "estimated" in n or "generation_tokens" in n
            }
        )
    assert metrics["vllm:zero_rounds"] == 39
    assert totals[0] == totals[1]
    assert totals[0]["vllm:estimated_flops_per_gpu"] > 0


@pytest.mark.cpu
@pytest.mark.parametrize("level", [1, 2])
def test_sleep(server, level):
    expected = server.greedy([[5, 6, 7]], 20)
    server.fetch(f"/sleep?level={level}", b"")
    assert json.loads(server.fetch("/is_sleeping"))["is_sleeping"]
    server.fetch("/wake_up?tags=weights", b"")
    if level == 2:
        server.fetch("/collective_rpc", b'{"method": "reload_weights"}')
    server.fetch("/wake_up?tags=kv_cache", b"")
    before = server.stats()["burst_tokens"]
    assert server.greedy([[5, 6, 7]], 20) == expected
    assert server.stats()["burst_tokens"] - before == 19
