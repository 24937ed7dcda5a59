"""Tool-call and reasoning parsers lose nothing when a chunk holds many tokens."""

import json
from itertools import combinations, pairwise

import pytest
import transformers
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser.parser_manager import ParserManager
from vllm.plugins import load_general_plugins

from benchmarks.common import SMALL, download

ARGUMENTS = {"city": "Zürich"}
CALL = json.dumps({"name": "weather", "arguments": ARGUMENTS}, ensure_ascii=False)
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
XML = (
    "<tool_call>\n<function=weather>\n<parameter=city>\nZürich\n</parameter>\n"
    "</function>\n</tool_call>"
)
THOUGHT = "<think>Ask the tool.</think>"
# Tool parser, reasoning parser, and what the model writes.
CASES = [
    ("hermes", None, f"One moment.{TAGGED}"),
    ("hermes", "qwen3", f"{THOUGHT}One moment.{TAGGED}"),
    ("hermes", "deepseek_r1", f"{THOUGHT}One moment.{TAGGED}"),
    ("qwen3_coder", "qwen3", f"{THOUGHT}One moment.{XML}"),
    ("llama3_json", None, CALL),
    ("pythonic", None, '[weather(city="Zürich")]'),
]
REQUEST = ChatCompletionRequest(
    messages=[{"role": "user", "content": "Rain?"}],
    tool_choice="auto",
    tools=[
        {
            "type": "function",
            "function": {
                "name": "weather",
                "parameters": {"properties": {"city": {"type": "string"}}},
            },
        }
    ],
)


@pytest.fixture(scope="module")
def tokenizer():
    load_general_plugins()
    tokenizer = transformers.AutoTokenizer.from_pretrained(download(SMALL))
    tags = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
    tokenizer.add_tokens(tags)
    return tokenizer


def replay(parser, tokenizer, tokens, cuts):
    """What a client has in the end: reasoning, content, and the call."""
    reasoning = content = name = arguments = ""
    for start, end in pairwise([0, *cuts, len(tokens)]):
        chunk = tokens[start:end]
        delta = parser.parse_delta(
            tokenizer.decode(chunk), chunk, REQUEST, [5], finished=end == len(tokens)
        )
        if delta is not None:
            reasoning += delta.reasoning or ""
            content += delta.content or ""
            for call in delta.tool_calls:
                name += call.function.name or ""
                arguments += call.function.arguments or ""
    return reasoning, content, name, arguments and json.loads(arguments)


@pytest.mark.parametrize(("tools", "reasoning", "text"), CASES, ids=lambda v: str(v)[:12])
def test_every_split_gives_the_same_call(tokenizer, tools, reasoning, text):
    kind = ParserManager.get_parser(tools, reasoning, enable_auto_tools=True)
    tokens = tokenizer.encode(text)
    expected = (
        "Ask the tool." if reasoning else "",
        "One moment." if "One moment." in text else "",
        "weather",
        ARGUMENTS,
    )
    boundaries = range(2, len(tokens))
    splits = [(), *combinations(boundaries, 1)]
    splits += [boundaries[size - 1 :: size] for size in range(1, 17)]
    for cuts in splits:
        parser = kind(tokenizer, REQUEST.tools)
        # The first token comes from the prefill, so no burst shares its chunk.
        assert replay(parser, tokenizer, tokens, [1, *cuts]) == expected, cuts
