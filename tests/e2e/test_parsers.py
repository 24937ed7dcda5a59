"""Tool-call and reasoning parsers lose nothing when a chunk holds many tokens."""

import asyncio
import json
from itertools import count

import pytest
import transformers
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.chat_completion.stream_processor import ChatStreamProcessor
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.parser.parser_manager import ParserManager
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector

from benchmarks.common import SMALL, download
from benchmarks.server import FRONTENDS
from tests.forks import serve
from tests.models import save_tape
from vllm_plugin_zero.serving.token_by_token import split
from vllm_plugin_zero.upstream.releases import installed_release

THOUGHT, TEXT = "Ask the tool.", "Let me look."
CALLS = [("clock", {"zone": "Europe/Oslo"}), ("clock", {"zone": "Europe/Zürich"})]
SCHEMA = {"type": "object", "properties": {"zone": {"type": "string"}}}
TOOL = {"name": "clock", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TOOL}]
# DeepSeek writes its tags with full-width bars.
CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END = DEEPSEEK_TAGS = [
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
]
KIMI_TAGS = [
    f"<|tool_{name}|>"
    for name in (
        *("calls_section_begin", "call_begin", "call_argument_begin"),
        *("call_end", "calls_section_end"),
    )
]
TAGS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    *DEEPSEEK_TAGS,
    *KIMI_TAGS,
]


def calls(form, between=""):
    """Both calls, with ZONE in `form` for each one's argument and PLACE for its index."""
    return between.join(
        form.replace("ZONE", arguments["zone"]).replace("PLACE", str(place))
        for place, (_, arguments) in enumerate(CALLS)
    )


ARGUMENTS = '{"zone": "ZONE"}'
CALL = f'{{"name": "clock", "arguments": {ARGUMENTS}}}'
TAGGED = calls(f"<tool_call>\n{CALL}\n</tool_call>")
# What a model writes for each tool parser.
SCRIPTS = {
    "deepseek_v3": TEXT
    + CALLS_BEGIN
    + calls(f"{CALL_BEGIN}function{SEP}clock\n```json\n{ARGUMENTS}\n```{CALL_END}", "\n")
    + CALLS_END,
    "deepseek_v31": TEXT
    + CALLS_BEGIN
    + calls(f"{CALL_BEGIN}clock{SEP}{ARGUMENTS}{CALL_END}")
    + CALLS_END,
    "glm47": TEXT
    + calls(
        "<tool_call>clock<arg_key>zone</arg_key><arg_value>ZONE</arg_value></tool_call>"
    ),
    "granite4": TEXT + TAGGED,
    "hermes": TEXT + TAGGED,
    "kimi_k2": TEXT
    + KIMI_TAGS[0]
    + calls("{1}functions.clock:PLACE{2}{a}{3}".format(*KIMI_TAGS, a=ARGUMENTS))
    + KIMI_TAGS[4],
    "llama3_json": calls(CALL.replace("arguments", "parameters"), "; "),
    "pythonic": "[" + calls('clock(zone="ZONE")', ", ") + "]",
    "qwen3_coder": TEXT
    + calls(
        "<tool_call>\n<function=clock>\n<parameter=zone>\nZONE\n</parameter>\n"
        "</function>\n</tool_call>",
        "\n",
    ),
    "xlam": "[" + calls(CALL, ", ") + "]",
}
# Tool parser and reasoning parser.
PAIRS = [
    *((name, None) for name in SCRIPTS),
    ("deepseek_v31", "deepseek_r1"),
    ("glm47", "glm47"),
    ("hermes", "deepseek_r1"),
    ("hermes", "step3"),
    ("kimi_k2", "kimi_k2"),
    ("qwen3_coder", "qwen3"),
]


def script(tools, reasoning):
    return f"{THOUGHT}</think>" * bool(reasoning) + SCRIPTS[tools]


def expected(tools, reasoning):
    return THOUGHT * bool(reasoning), TEXT * (TEXT in SCRIPTS[tools]), CALLS


def joined(deltas):
    """What a client has in the end: reasoning, content and calls."""
    reasoning, content, made = "", "", {}
    for delta in deltas:
        reasoning += delta.get("reasoning") or ""
        content += delta.get("content") or ""
        for call in delta.get("tool_calls") or ():
            parts = made.setdefault(call["index"], {"name": "", "arguments": ""})
            for key in parts:
                parts[key] += (call.get("function") or {}).get(key) or ""
    made = [(c["name"], json.loads(c["arguments"] or "null")) for c in made.values()]
    return reasoning, content.strip(), made


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(SMALL))
    tokenizer.add_tokens(TAGS)
    tokenizer.chat_template = "<think>{{ messages[-1].content }}"
    return tokenizer


def stream(tokenizer, text, size, *, unread=1, whole=False, abort=False, **options):
    """The deltas for steps of `size` tokens, read after every `unread` steps."""
    params = SamplingParams(output_kind=RequestOutputKind.DELTA, **options)
    prompt = tokenizer.encode("<think>")
    request = EngineCoreRequest("a", prompt, None, params, None, 0, None, None, None)
    request.external_req_id = "a"
    tokens = [*tokenizer.encode(text), *[tokenizer.eos_token_id] * (not abort)]

    async def outputs():
        processor = OutputProcessor(tokenizer, collect_stats=False)
        queue = RequestOutputCollector(params.output_kind, "a")
        processor.add_request(request, None, queue=queue)
        for step in count(1):
            output = EngineCoreOutput("a", tokens[(step - 1) * size : step * size])
            if not output.new_token_ids:
                output.finish_reason = FinishReason.ABORT
            elif tokenizer.eos_token_id in output.new_token_ids:
                output.finish_reason = FinishReason.STOP
            processor.process_outputs([output])
            if not processor.has_unfinished_requests():
                yield queue.get_nowait()
                return
            if step % unread == 0 and queue.output:
                yield queue.get_nowait()

    async def read():
        source = outputs() if whole else split(outputs(), params, tokenizer)
        return [output async for output in source]

    *earlier, last = everything = asyncio.run(read())
    assert last.finished and not any(output.finished for output in earlier)
    return [output.outputs[0] for output in everything]


def parsed(tokenizer, tools, reasoning, size, **options):
    kind = ParserManager.get_parser(tools, reasoning, enable_auto_tools=True)
    request = ChatCompletionRequest(messages=[], tools=TOOLS, tool_choice="auto")
    parser = kind(tokenizer, request.tools)
    chat = ChatStreamProcessor(request, parser, enable_auto_tools=True, parser_cls=kind)
    prompt = tokenizer.encode("<think>")
    steps = [
        chat.step(delta.text, list(delta.token_ids), delta.finish_reason, prompt)
        for delta in stream(tokenizer, script(tools, reasoning), size, **options)
    ]
    return joined(step.delta.model_dump() for step in steps if step.delta)


@pytest.mark.parametrize("pair", PAIRS, ids=str)
def test_the_size_of_steps_does_not_matter(tokenizer, pair):
    for size in (1, 2, 3, 7, 16, 200):
        for options in {}, {"stop": ["User:"]}, {"unread": 3}:
            assert parsed(tokenizer, *pair, size, **options) == expected(*pair), size


@pytest.mark.parametrize(
    ("pair", "size", "options"),
    [
        (("deepseek_v31", None), 16, {}),
        (("deepseek_v31", None), 1, {"unread": 16}),
        (("hermes", "deepseek_r1"), 1, {"stop": ["User:"]}),
    ],
)
def test_vllm_still_needs_the_split(tokenizer, pair, size, options):
    assert parsed(tokenizer, *pair, size, whole=True, **options) != expected(*pair)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stop": ["never written"]},
        {"stop": ["ol. Z"]},
        {"stop": ["ol. Z"], "include_stop_str_in_output": True},
        {"stop": ["never written"], "abort": True},
        {"abort": True},
        {"stream_interval": 4},
    ],
    ids=str,
)
def test_each_token_has_its_own_text_and_nothing_else_changes(tokenizer, options):
    text = "Ask 🕰 the tool. Zürich"
    own = [delta.text for delta in stream(tokenizer, text, 1, whole=True)]
    assert "" in own[:-1]  # The clock takes several tokens.
    for size in (1, 4, 200):
        *_, end = whole = stream(tokenizer, text, size, whole=True, **options)
        *earlier, last = pieces = stream(tokenizer, text, size, **options)
        tokens = [[token] for delta in whole for token in delta.token_ids]
        assert [piece.token_ids for piece in pieces if piece.token_ids] == tokens
        rest = "".join(delta.text for delta in whole)
        for piece, full in zip(pieces, own, strict=False):
            assert piece.text == rest[: len(full)]
            rest = rest[len(full) :]
        assert not rest and not any(piece.finished() for piece in earlier)
        assert last.finish_reason == end.finish_reason
        assert last.stop_reason == end.stop_reason


def test_a_reader_that_leaves_closes_vllms_stream(tokenizer):
    """That is how vLLM learns to abort the request."""

    async def outputs():
        delta = CompletionOutput(0, "a b", tokenizer.encode("a b"), None, None)
        yield RequestOutput("a", None, [5], None, [delta], finished=False)

    async def leave():
        source = outputs()
        pieces = split(source, SamplingParams(), tokenizer)
        await anext(pieces)
        await pieces.aclose()
        assert source.ag_frame is None

    asyncio.run(leave())


# The model hesitates until this position, so prompts of different lengths have their
# bursts end at each offset of the script.
HESITATION, START = " um", 18


def save_scripted_model(folder, tokenizer, text):
    tape = [*tokenizer.encode(HESITATION * START + text), tokenizer.eos_token_id]
    return save_tape(folder, tokenizer, tape)


def events(server, path, length, **body):
    messages = [{"role": "user", "content": HESITATION * length}]
    body |= {"input" if path == "responses" else "messages": messages}
    # The script wins by far at any temperature, and several choices need one above 0.
    body |= {"model": server.model, "stream": True, "temperature": 0.1}
    lines = server.fetch(f"/v1/{path}", json.dumps(body).encode()).splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def chat(server, length, **body):
    chunks = events(server, "chat/completions", length, tools=TOOLS, **body)
    return joined(choice["delta"] for chunk in chunks for choice in chunk["choices"])


def chat_with_a_stop_string(server, length):
    return chat(server, length, stop=["User:"])


def responses(server, length):
    seen = events(server, "responses", length, tools=[{"type": "function"} | TOOL])
    assert seen[-1]["type"] == "response.completed"
    deltas = []
    for event in seen:
        function = None
        match event["type"].removeprefix("response."):
            case "reasoning_text.delta":
                deltas.append({"reasoning": event["delta"]})
            case "output_text.delta":
                deltas.append({"content": event["delta"]})
            case "output_item.added" if "name" in event["item"]:
                function = {"name": event["item"]["name"]}
            case "function_call_arguments.delta":
                function = {"arguments": event["delta"]}
        if function:
            call = {"index": event["output_index"], "function": function}
            deltas.append({"tool_calls": [call]})
    return joined(deltas)


def messages(server, length):
    tools = [{"name": "clock", "input_schema": SCHEMA}]
    seen = events(server, "messages", length, tools=tools, max_tokens=200)
    assert seen[-1]["type"] == "message_stop"
    deltas = []
    for event in seen:
        part = event.get("delta") or event.get("content_block") or {}
        deltas.append({"reasoning": part.get("thinking"), "content": part.get("text")})
        function = {"name": part.get("name"), "arguments": part.get("partial_json")}
        if any(function.values()):
            deltas[-1]["tool_calls"] = [{"index": event["index"], "function": function}]
    return joined(deltas)


@pytest.fixture(
    scope="module",
    params=[
        ("deepseek_v31", "deepseek_r1", "python"),
        ("deepseek_v31", "deepseek_r1", "rust"),
        pytest.param(("qwen3_coder", "qwen3", "python"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def server(request, tokenizer, tmp_path_factory):
    tools, reasoning, frontend = request.param
    folder = tmp_path_factory.mktemp("scripted")
    model = save_scripted_model(folder, tokenizer, script(tools, reasoning))
    flags = "--dtype float32 --max-num-seqs 16 --enable-auto-tool-choice"
    flags += f" --tool-call-parser {tools} --reasoning-parser {reasoning}"
    # Without a time budget, every burst has 16 rounds.
    env = FRONTENDS[frontend] | {"VLLM_ZERO_BURST_MS": "0"}
    with serve(model, folder, *flags.split(), **env) as running:
        yield running


@pytest.mark.parametrize("ask", [chat, chat_with_a_stop_string, responses, messages])
def test_bursts_that_end_at_any_offset(server, ask):
    if ask is messages and server.rust and installed_release() == "0.35":
        pytest.skip("this Rust frontend does not serve Anthropic's messages")
    before = server.stats()
    for length in range(1, 17):
        reasoning, content, made = ask(server, length)
        assert reasoning.strip() == (HESITATION * (START - 1 - length) + THOUGHT).strip()
        assert (content, made) == (TEXT, CALLS)
    rounds, bursts = (server.stats()[key] - before[key] for key in ("rounds", "bursts"))
    assert rounds > 8 * bursts > 0


def test_each_choice_keeps_its_tokens_logprobs_and_usage(server):
    options = {"n": 2, "logprobs": True, "top_logprobs": 1, "stop": ["me look"]}
    *chunks, last = events(
        server, "chat/completions", 16, stream_options={"include_usage": True}, **options
    )
    total = 0
    for index in range(2):
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        reasoning, content, _ = joined(part["delta"] for part in parts)
        assert (reasoning.strip(), content) == (HESITATION.strip() + THOUGHT, "Let")
        assert [p["finish_reason"] for p in parts if p.get("finish_reason")] == ["stop"]
        scores = [s for p in parts if p.get("logprobs") for s in p["logprobs"]["content"]]
        written = "".join(score["token"] for score in scores)
        assert written == f"{HESITATION}{THOUGHT}</think>Let me look"
        total += len(scores)
    assert last["usage"]["completion_tokens"] == total


def test_a_stream_without_a_parser_keeps_its_chunks(server):
    options = {"model": server.model, "temperature": 0, "max_tokens": 40}
    chunks = server.client.completions.create(prompt=[5], stream=True, **options)
    assert len(list(chunks)) < 10
