"""Digests of vLLM's definitions, read from its files.

Nothing is imported or parsed, so this is quick, and sees past our own patches.
"""

import hashlib
import re
from functools import cache
from pathlib import Path

import vllm

ROOT = Path(vllm.__file__).parent
_DOCSTRING_OR_COMMENT = re.compile(
    r'""".*?"""|#[^\n]*|("(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])*\')', re.S
)
_KERNEL = re.compile(r"^@triton\.jit\b.*?^def (\w+)", re.M | re.S)
# Leaves out what a formatter may add: line breaks, and commas before a bracket.
_TOKEN = re.compile(r"\w+|,(?!\s*[)\]}])|[^\w\s,]")
_STATEMENT_INDENT = re.compile(r"^ +(?=\w)", re.M)
_INNERMOST_BRACKETS = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")


def digest(module: str, name: str) -> str | None:
    """Of a definition and the Triton kernels of its module that it reaches.

    A field's definition is each line of its class that declares or assigns it.
    Comments, docstrings and line breaks do not count. None if there is no such name.
    """
    code, kernels = _read(module)
    names, parts = [name], []
    for each in names:  # Grows by the kernels that each one uses.
        if (text := _definition(code, each)) is None:
            return None
        tokens = _TOKEN.findall(text)
        names += sorted(kernels.intersection(tokens).difference(names))
        parts += [*tokens, *_nesting(text)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()[:12]


@cache
def _read(module: str) -> tuple[str, frozenset[str]]:
    """The module's code, and the names of its kernels."""
    path = ROOT.joinpath(*module.split("."))
    for file in (path.with_suffix(".py"), path / "__init__.py"):
        if file.exists():
            code = _DOCSTRING_OR_COMMENT.sub(r"\1", file.read_text("utf-8"))
            return code, frozenset(_KERNEL.findall(code))
    return "", frozenset()


def _definition(code: str, name: str) -> str | None:
    for depth, part in enumerate(name.split(".")):
        indent = " " * 4 * depth
        # A body's lines are empty, or indented further, or close a bracket.
        body = rf"(?:\n(?:{indent}[ )\]].*| *$))*"
        found = re.search(
            rf"\n{indent}(?:async def|def|class) {part}\b.*{body}", code, re.M
        )
        if not found:
            field = rf"^(?:{indent}{part}:| +self\.{part}(?::| [-+]?=)).*"
            return "\n".join(re.findall(field, code, re.M)) or None
        code = found[0]
    return code


def _nesting(text: str) -> list[str]:
    """How far each statement is indented."""
    replaced = 1
    while replaced:
        text, replaced = _INNERMOST_BRACKETS.subn("", text)
    return [str(len(indent)) for indent in _STATEMENT_INDENT.findall(text)]
