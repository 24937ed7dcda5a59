"""The contract names each seam with vLLM, so that a new release's review misses none."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path
from types import ModuleType

import pytest

import vllm_plugin_zero
from vllm_plugin_zero.cuda.worker import ZeroCudaRunner, ZeroCudaWorker
from vllm_plugin_zero.hijack import list_hijacks
from vllm_plugin_zero.scheduler.scheduler import ZeroScheduler
from vllm_plugin_zero.upstream import contract, names, source
from vllm_plugin_zero.upstream.releases import SUPPORTED, installed_release

PACKAGE = Path(vllm_plugin_zero.__file__).parent
pytestmark = pytest.mark.skipif(
    installed_release() != SUPPORTED[-1], reason="the contract has the newest names"
)
PATCHING = "apply_hijack", "hijacked", "patches"
SCHEDULER_CLASSES = {
    "v1.core.sched.scheduler": ["Scheduler"],
    "v1.core.sched.output": ["SchedulerOutput", "NewRequestData", "CachedRequestData"],
    "v1.request": ["Request"],
}


def unlisted(definitions):
    listed = set(map(str, contract.entries()))
    assert definitions
    return sorted(d for d in definitions if not {d, d.rpartition(".")[0]} & listed)


def last_names():
    return {entry.name.rpartition(".")[2] for entry in contract.entries()}


def nodes(folder):
    for path in folder.rglob("*.py"):
        yield from ast.walk(ast.parse(path.read_text()))


def definition(function):
    function = inspect.unwrap(function)
    return f"{function.__module__}.{function.__qualname__}"


def is_vllms(thing):
    return getattr(thing, "__module__", "").startswith("vllm.")


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("vllm_plugin_zero.")


@pytest.mark.cpu
def test_overridden_methods():
    # Importing the CPU's worker disables CUDA, also in a run that only collects this.
    from vllm_plugin_zero.cpu.worker import ZeroCpuWorker

    found = set()
    for cls in (ZeroScheduler, ZeroCudaRunner, ZeroCudaWorker, ZeroCpuWorker):
        ours = filter(is_ours, cls.__mro__)
        base = next(filter(is_vllms, cls.__mro__))
        overridden = (getattr(base, name, None) for c in ours for name in vars(c))
        found |= {definition(f) for f in overridden if inspect.isfunction(f)}
    assert not unlisted(found)


def test_patched_functions(stock):
    shared = (h for h in list_hijacks() if isinstance(h.target, type | ModuleType))
    ours = [h for h in shared if is_ours(h.patch)]
    # A wrapper has the name of its original, which may be inherited.
    originals = [f for h in ours for f in (h._displaced, getattr(h.target, h.name))]
    assert not unlisted({definition(f) for f in originals if is_vllms(f)})


def strings(expression, tree):
    """What an expression may stand for, also through a constant or a loop's variable."""
    for node in ast.walk(expression):
        match node:
            case ast.Constant(str(text)):
                yield text
            case ast.Attribute(ast.Name("names"), name):
                yield getattr(names, name)
            case ast.Name(name) if tree:
                for other in ast.walk(tree):
                    match other:
                        case ast.For(bound, value) | ast.Assign([bound], value):
                            if name in re.findall(r"\w+", ast.unparse(bound)):
                                yield from strings(value, None)


def patched_in(code):
    """The functions that a file patches on whatever it imports from vLLM."""
    tree = ast.parse(code)
    imported = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm"
        for alias in node.names
    }
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Name(call), [target, name, *_]) if call in PATCHING:
                root, dot, rest = ast.unparse(target).partition(".")
                if root in imported:
                    owner = pkgutil.resolve_name(imported[root] + dot + rest)
                    found = (getattr(owner, n, None) for n in strings(name, tree))
                    yield from (
                        definition(f)
                        for f in found
                        if inspect.isroutine(f) and is_vllms(f)
                    )


def test_patches_that_this_process_does_not_apply():
    files = PACKAGE.rglob("*.py")
    assert not unlisted({name for path in files for name in patched_in(path.read_text())})


def test_a_listed_method_of_another_class_is_no_excuse():
    code = "from vllm import LLM\nfor name in ['__init__']: apply_hijack(LLM, name, f)"
    assert "__init__" in last_names()
    assert unlisted({*patched_in(code)}) == ["vllm.entrypoints.llm.LLM.__init__"]


def test_written_fields_of_the_scheduler():
    written = set()
    for node in nodes(PACKAGE / "scheduler"):
        match node:
            case ast.Attribute(attr=field, ctx=ast.Store()) | ast.Subscript(
                ast.Attribute(attr=field), ctx=ast.Store()
            ):
                written.add(field)
    theirs = {
        field
        for module, classes in SCHEDULER_CLASSES.items()
        for cls in classes
        for field in written
        if source.digest(module, f"{cls}.{field}")
    }
    assert "num_computed_tokens" in theirs
    assert not theirs - last_names()
