"""The vLLM names that this package's source relies on, and their parameters.

`contract.json` holds them as they are in the supported vLLM. After adapting the
code to another, rewrite it with `make contract`.
"""

import ast
import hashlib
import inspect
import json
import pkgutil
import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

FILE = Path(__file__).with_suffix(".json")
# For each qualified name: its parameters, "" if it is no function, or a digest of the
# source if it is a kernel that we replace.
Contract = Mapping[str, str]
_DIGEST = "source "
_NEEDS_A_DRIVER = "vllm.platforms.cuda"
# Classes whose objects we get from vLLM, and never import.
_REACHED = {
    "vllm.v1.core": [
        "block_pool.BlockPool",
        "kv_cache_coordinator.KVCacheCoordinator",
        "kv_cache_manager.KVCacheManager",
        "single_type_kv_cache_manager.SingleTypeKVCacheManager",
        "sched.output.CachedRequestData",
    ],
    "vllm.v1.structured_output": ["request.StructuredOutputRequest"],
    "vllm.v1.worker.gpu": [
        "cudagraph_utils.ModelCudaGraphManager",
        "sample.logprob.LogprobTokenIdsState",
        "sample.penalties.PenaltiesState",
        "sample.states.SamplingStates",
        "sample.thinking_budget.ThinkingBudgetState",
        "spec_decode.utils.DraftTokensHandler",
        "states.RequestState",
    ],
}


def load() -> Contract:
    return json.loads(FILE.read_text())


def save() -> None:
    FILE.write_text(json.dumps(from_source(), indent=0) + "\n")


def mismatches(contract: Contract) -> Iterator[str]:
    """Call this before any patch or stand-in is in place."""
    for name, expected in contract.items():
        replaced = expected.startswith(_DIGEST)
        try:
            found = _digest(name) if replaced else _describe(name)
        except Exception as error:  # Importing a changed module can raise anything.
            yield f"{name} is missing ({error})"
            continue
        if found != expected and replaced:
            yield f"{name} has changed, so its CPU stand-in may no longer match"
        elif found != expected:
            yield f"{name} takes {found or 'no arguments'}, not {expected}"


def from_source() -> Contract:
    described = {name: _describe(name) for name in used_names()}
    return described | {name: _digest(name) for name in replaced_names()}


def replaced_names() -> list[str]:
    from vllm_plugin_zero.cpu.stand_ins import STAND_INS

    return sorted(STAND_INS)


def used_names() -> list[str]:
    """What we import, and each member of that whose name we use anywhere."""
    names = {f"{root}.{name}" for root, classes in _REACHED.items() for name in classes}
    used: set[str] = set()
    for path in Path(__file__).parents[1].rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.ImportFrom(str(module)) if re.match(r"vllm\b", module):
                    names.update(f"{module}.{alias.name}" for alias in node.names)
                case ast.Attribute(attr=name) | ast.FunctionDef(name=name):
                    used.add(name)
                case ast.Constant(str(name)):  # As given to `getattr` or to a patch.
                    used.add(name)
    used = {name for name in used if not name.startswith("__")}
    for owner in sorted(name for name in names if not name.startswith(_NEEDS_A_DRIVER)):
        names.update(f"{owner}.{m}" for m in used & _members(pkgutil.resolve_name(owner)))
    return sorted(names)


@cache
def _own_members(cls: type) -> set[str]:
    """From its source, which has those that only methods set, and none of our patches."""
    source = inspect.getsource(cls)
    declared = {*re.findall(r"^    (?:async )?(?:def |class )?(\w+)", source, re.M)}
    assigned = re.findall(r"\bself\.(\w+)(?::[^=\n]+)? = ", source)
    return declared & {*vars(cls), *inspect.get_annotations(cls)} | {*assigned}


def _class_members(cls: type) -> frozenset[str]:
    return frozenset().union(*map(_own_members, filter(_is_vllms, cls.__mro__)))


def _members(owner: object) -> frozenset[str]:
    if isinstance(owner, type):
        return _class_members(owner)
    if inspect.ismodule(owner):
        return frozenset(
            re.findall(r"^(?:def |class )?(\w+)", inspect.getsource(owner), re.M)
        ) & {*dir(owner)}
    return frozenset()


def _describe(name: str) -> str:
    parent, _, member = name.rpartition(".")
    if parent == _NEEDS_A_DRIVER:
        source = Path(find_spec(parent).origin).read_text()  # type: ignore[union-attr, arg-type]
        if not re.search(rf"^(class )?{member}\b", source, re.M):
            raise AttributeError(f"{parent} does not define {member}")
        return ""
    owner: Any = pkgutil.resolve_name(parent)
    if isinstance(owner, type) and not hasattr(owner, member):
        if member not in _class_members(owner):
            raise AttributeError(f"{owner.__name__} has no attribute {member}")
        return ""
    value = pkgutil.resolve_name(name)
    if not (inspect.isfunction(value) or inspect.ismethod(value)):
        return ""
    return f"({', '.join(inspect.signature(value).parameters)})"


def _digest(name: str) -> str:
    """Of a kernel and all of vLLM's that it calls, without comments or layout."""
    functions, trees = [_function(pkgutil.resolve_name(name))], []
    for function in functions:  # Grows by what each one names.
        trees.append(
            tree := ast.parse(inspect.cleandoc("\n" + inspect.getsource(function)))
        )
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                named = _function(function.__globals__.get(node.id))
                is_kernel = named is not function.__globals__.get(node.id)
                if is_kernel and _is_vllms(named) and named not in functions:
                    functions.append(named)
    # Not `ast.dump`, whose text depends on Python's version.
    words = re.findall(r"[\w.]+|[^\s(),'\"]", "".join(map(ast.unparse, trees)))
    return _DIGEST + hashlib.sha256(" ".join(words).encode()).hexdigest()[:12]


def _function(kernel: Any) -> Any:
    """The Python function inside Triton's wrappers."""
    while type(kernel).__module__.startswith("triton") and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def _is_vllms(value: object) -> bool:
    return getattr(value, "__module__", "").partition(".")[0] == "vllm"
