"""The contract names each seam with vLLM, so that a new release's review misses none."""

import ast
import inspect
from pathlib import Path

import pytest

import vllm_plugin_zero
from vllm_plugin_zero.cuda.worker import ZeroCudaRunner, ZeroCudaWorker
from vllm_plugin_zero.hijack import list_hijacks
from vllm_plugin_zero.scheduler.scheduler import ZeroScheduler
from vllm_plugin_zero.upstream import contract, names, source

PACKAGE = Path(vllm_plugin_zero.__file__).parent
# These patches change Python and Triton.
NOT_VLLMS = {"excepthook", "__call__"}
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
    ours = [h for h in list_hijacks() if is_ours(h.patch)]
    # A wrapper has the name of its original, which may be inherited.
    originals = [f for h in ours for f in (h._displaced, getattr(h.target, h.name))]
    assert not unlisted({definition(f) for f in originals if is_vllms(f)})


def test_patches_that_this_process_does_not_apply():
    patched = set()
    for node in nodes(PACKAGE):
        match node:
            case ast.Call(ast.Name("apply_hijack"), [_, name, *_]):
                if "mode='add'" in ast.unparse(node):
                    continue
                if isinstance(name, ast.Constant):
                    patched.add(name.value)
                elif isinstance(name, ast.Attribute):
                    patched.add(getattr(names, name.attr))
    assert patched - last_names() == NOT_VLLMS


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
