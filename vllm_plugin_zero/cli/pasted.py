"""Reads a server's command line as people paste it. No shell sees it."""

import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
# Words that only join a command to its variables.
_JOINTS = "env", "export", "exec", "&&", ";", "$"
_REDIRECTION = re.compile(r"\d?>.*|[|&]|&>.*")
_PROGRAMS = re.compile(r"vllm|docker|podman|uvx?|sudo|nohup|(ba)?sh|python[\d.]*")
_MODULE = "vllm.entrypoints.openai.api_server"
# The variables that the doctor sets for its verdict. Others, such as PYTHONPATH or a
# logging configuration, could make it load code.
_COUNTED = re.compile(
    r"VLLM_(?!LOGGING_|CONFIGURE_LOGGING)(?!\w*_PATH$)\w+|HF_\w+|CUDA_VISIBLE_DEVICES"
)


class Command(NamedTuple):
    flags: list[str]  # What follows `vllm serve`.
    variables: dict[str, str]
    ignored: list[str]  # The names of the other variables.


def read_command(arguments: Sequence[str]) -> Command:
    """From separate words, from one quoted string, or with "-" from standard input."""
    words, variables = _words(arguments), {}
    while words and (words[0] in _JOINTS or _ASSIGNMENT.fullmatch(words[0])):
        if found := _ASSIGNMENT.fullmatch(words.pop(0)):
            variables[found[1]] = found[2]
    counted = {name: v for name, v in variables.items() if _COUNTED.fullmatch(name)}
    flags = _after_program(words)
    for word in (*flags, *counted.values()):
        if re.search(r"\$[({A-Za-z_]|`", word) and not word.startswith("{"):
            raise ValueError(
                f"the doctor runs no shell, so write out the value of {word}"
            )
    return Command(flags, counted, [name for name in variables if name not in counted])


def _words(arguments: Sequence[str]) -> list[str]:
    if len(arguments) == 1 and arguments[0] == "-":
        words = _split(sys.stdin.read())
    elif (
        len(arguments) == 1
        and len(arguments[0].split()) > 1
        and not os.path.exists(arguments[0])
    ):
        words = _split(arguments[0])
    else:  # A continuation that was pasted onto one line leaves a space before its word.
        words = [word.strip() for word in arguments if word.strip() not in ("", "\\")]
    ends = (at for at, word in enumerate(words) if _REDIRECTION.fullmatch(word))
    return words[: next(ends, None)]


def _split(text: str) -> list[str]:
    text = re.sub(r"\\[ \t]*\r?\n", " ", text.removeprefix("\ufeff"))
    text = re.sub(r"(?m)^\s*#.*|;(?=\s)", " ", text)
    try:
        return [word.strip() for word in shlex.split(text) if word.strip()]
    except ValueError as error:
        raise ValueError(f"cannot read the command: {error}") from None


def _after_program(words: list[str]) -> list[str]:
    program = Path(words[0]).name if words else ""
    if program == "vllm" and words[1:2] == ["serve"]:
        return words[2:]
    if program.startswith("python") and words[1:3] == ["-m", _MODULE]:
        return words[3:]
    # A model is followed by a flag, if by anything.
    subcommand = len(words) > 1 and not any(word.startswith("-") for word in words[:2])
    if _PROGRAMS.fullmatch(program) or (subcommand and not os.path.exists(words[0])):
        raise ValueError(
            f"the doctor cannot read `{' '.join(words[:2])} ...`. Paste only vLLM's own "
            "part, as `[NAME=VALUE ...] vllm serve MODEL [FLAG ...]`. Of `docker run`, "
            "that is each `-e NAME=VALUE`, and what follows the name of the image."
        )
    return words
