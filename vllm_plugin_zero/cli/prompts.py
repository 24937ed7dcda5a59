"""The chats that `vllm-zero bench` measures on: its own, or those of a file."""

import json
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

_FORM = '{"messages": [{"role": "user", "content": "Hello"}]}'


class Chat(NamedTuple):
    source: str  # Names the chat in an error.
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None

    def plain_text(self) -> str:
        """For a model without a chat template."""
        texts = (text for m in self.messages for text in _texts(m.get("content")))
        return "".join(f"{text}\n\n" for text in texts)


def own_chats() -> dict[str, list[Chat]]:
    """By kind."""
    kinds = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    return {
        kind: [Chat(f"{kind} prompt {n}", **chat) for n, chat in enumerate(chats, 1)]
        for kind, chats in kinds.items()
    }


def read_chats(path: Path) -> list[Chat]:
    """Each line is a list of messages, or an object with `messages` and maybe `tools`."""
    data, chats = path.read_bytes(), []
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: save the file as UTF-8") from None
    # `splitlines` would also split at characters that a JSON string may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    for number, line in enumerate(lines, 1):
        source = f"{path}, line {number}"
        try:
            if line.strip():
                chats.append(_chat(source, json.loads(line)))
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{source}, column {error.colno}: not JSON ({error.msg}). Each line "
                f"must hold one whole chat, such as {_FORM}"
            ) from None
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None
    if not chats:
        raise ValueError(f"{path} is empty. Each line must hold a chat, such as {_FORM}")
    return chats


def _chat(source: str, value: Any) -> Chat:
    fields = value if isinstance(value, dict) else {"messages": value}
    messages = fields.get("messages")
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"no list of messages, as in {_FORM}")
    for number, message in enumerate(messages, 1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f'message {number} has no "role"')
        if not _texts(message.get("content")) and not message.get("tool_calls"):
            raise ValueError(f'message {number} has no "content"')
    return Chat(source, messages, fields.get("tools"))


def _texts(content: Any) -> list[str]:
    if content is None:
        return []
    parts = content if isinstance(content, list) else [content]
    texts: list[Any] = [p.get("text") if isinstance(p, dict) else p for p in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError('a message\'s "content" is not text, and only text is measured')
    return texts
