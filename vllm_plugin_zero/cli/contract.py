"""The vLLM names that this package's source relies on, and their parameters.

`contract.json` holds them as they are in the supported vLLM. After adapting the
code to another, rewrite it with `make contract`.
"""

import ast
import inspect
import json
import pkgutil
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_suffix(".json")
# A qualified name's parameters, or "" for what is not a function.
Contract = Mapping[str, str]


def load() -> Contract:
    return json.loads(FILE.read_text())


def mismatches(contract: Contract) -> Iterator[str]:
    for name, expected in contract.items():
        try:
            found = _describe(name)
        except Exception as error:  # Importing a changed module can raise anything.
            yield f"{name} is missing ({error})"
        else:
            if found != expected:
                yield f"{name} takes {found or 'no arguments'}, not {expected}"


def from_source() -> Contract:
    """What we import from vLLM, and the members that our subclasses override or use."""
    names: set[str] = set()
    for path in Path(__file__).parents[1].rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and re.match(r"vllm\b", node.module or "")
            for alias in node.names
            if node.module != "vllm.platforms.cuda"  # Importing it needs a driver.
        }
        names.update(imported.values())
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                for base in filter(
                    None, (imported.get(ast.unparse(b)) for b in node.bases)
                ):
                    members = _members(node) & _attributes(pkgutil.resolve_name(base))
                    names.update(f"{base}.{member}" for member in members)
    return {name: _describe(name) for name in sorted(names)}


def _members(subclass: ast.ClassDef) -> set[str]:
    defined = {n.name for n in subclass.body if isinstance(n, ast.FunctionDef)}
    return defined | set(re.findall(r"\b(?:self|cls)\.(\w+)", ast.unparse(subclass)))


@cache
def _attributes(cls: type) -> set[str]:
    """Those that only its methods set are found in its source."""
    sources = [
        inspect.getsource(c) for c in cls.__mro__ if c.__module__.startswith("vllm")
    ]
    return {*dir(cls), *re.findall(r"\bself\.(\w+)", "".join(sources))}


def _describe(name: str) -> str:
    parent, _, member = name.rpartition(".")
    owner: Any = pkgutil.resolve_name(parent)
    if isinstance(owner, type) and not hasattr(owner, member):
        if member not in _attributes(owner):
            raise AttributeError(f"{owner.__name__} has no attribute {member}")
        return ""
    value = pkgutil.resolve_name(name)
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return ""
    return f"({', '.join(inspect.signature(value).parameters)})"


def save() -> None:
    FILE.write_text(json.dumps(from_source(), indent=0) + "\n")
