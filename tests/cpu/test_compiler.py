"""The kernel cache never serves old code, and one that is unusable costs only time."""

import os
import runpy
import subprocess
import sys
from collections import namedtuple
from itertools import count
from unittest.mock import patch

import numba
import pytest
from filelock import FileLock, Timeout
from numba.core.ccallback import CFunc

from vllm_plugin_zero.cpu.kernels import compiler
from vllm_plugin_zero.cpu.kernels.compiler import compile_native, showing_progress
from vllm_plugin_zero.cpu.kernels.fingerprint import fingerprint

HELPERS = """
from numba import types
from numba.extending import intrinsic
from vllm_plugin_zero.cpu.kernels.compiler import inlined

CONSTANT, ATTRIBUTE = 1, 20

def emit_number(context):
    return context.get_constant(types.int64, 300)

@intrinsic
def emitted(typer):
    return types.int64(), lambda context, *rest: emit_number(context)

def build(captured):
    return inlined(lambda: captured)

built = build(4000)

@inlined
def helper(default=50000):
    return CONSTANT + emitted() + built() + default + 600000
"""
KERNEL = """
import helpers
from helpers import helper

def total():
    return helper() + helpers.ATTRIBUTE
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Imports a kernel afresh, on the given helpers, and compiles it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "kernel.py").write_text(KERNEL)

    def build(helpers):
        (tmp_path / "helpers.py").write_text(helpers)
        kernel = runpy.run_path(str(tmp_path / "kernel.py"), run_name=__name__)["total"]
        compiled = compile_native(kernel, "int64()")
        sys.modules.pop("helpers")
        return compiled

    return build


def test_an_edit_to_anything_that_a_kernel_reaches_compiles_it_again(build):
    assert build(HELPERS).ctypes() == 654321
    for number in (1, 20, 300, 4000, 50000, 600000):
        edited = HELPERS.replace(f"{number}", f"{2 * number}", 1)
        assert build(edited).ctypes() == 654321 + number


def test_an_edit_to_anything_else_does_not(build):
    assert build(HELPERS).cache_hits == 0
    assert build(f"UNUSED = 7\n{HELPERS}").cache_hits == 1


def test_a_compiler_setting_is_part_of_the_key(build, monkeypatch):
    build(HELPERS)
    monkeypatch.setattr(numba.config, "LOOP_VECTORIZE", 0)
    assert build(HELPERS).cache_hits == 0


def test_a_named_tuple_that_moves_or_changes_gives_another_key():
    def key(module, fields):
        def function(group: namedtuple("Group", fields, module=module)):
            pass

        return fingerprint(function)

    assert key("here", "a") == key("here", "a")
    assert len({key("here", "a"), key("there", "a"), key("here", "b")}) == 3


@pytest.mark.slow
def test_every_process_gives_our_kernels_the_same_keys():
    script = """
import gc
from vllm_plugin_zero.cpu.kernels import attention, experts, linear, verification
from vllm_plugin_zero.cpu.kernels.fingerprint import fingerprint
from vllm_plugin_zero.cpu.kernels.launch import Kernel
for key in sorted(fingerprint(k.function) for k in gc.get_objects() if type(k) is Kernel):
    print(key)
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        ).split()
        for seed in "12"
    )
    assert first == second
    assert len(set(first)) == len(first) > 15


@pytest.fixture
def compile_and_call(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_cache_failures", count())
    source = tmp_path / "double.py"
    source.write_text("def double(x):\n    return 2 * x\n")
    function = runpy.run_path(str(source), run_name=__name__)["double"]
    return lambda: compile_native(function, "int64(int64)").ctypes(21)


def test_a_compile_locks_its_own_kernel_only(build, compile_and_call, tmp_path, zero_log):
    original = CFunc.compile

    def beside_another(kernel):
        with pytest.raises(Timeout):
            FileLock(kernel._cache.lock.lock_file).acquire(blocking=False)
        with patch.object(CFunc, "compile", original):
            assert compile_and_call() == 42
        original(kernel)

    with patch.object(CFunc, "compile", beside_another):
        assert build(HELPERS).ctypes() == 654321
    assert len(list(tmp_path.rglob("*.nbi"))) == 2
    assert "without Numba's disk cache" not in zero_log.text


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_corrupt_cache(compile_and_call, tmp_path, zero_log, pattern):
    with patch.object(numba.config, "CACHE_DIR", str(tmp_path / "cache")):
        assert compile_and_call() == 42
        [file] = (tmp_path / "cache").rglob(pattern)
        file.write_bytes(file.read_bytes()[:40])
        assert compile_and_call() == 42
    assert "without Numba's disk cache" in zero_log.text


def test_progress_is_shown_only_while_the_cache_fills(compile_and_call, tmp_path, capsys):
    for shown in (True, False):
        with patch.object(numba.config, "CACHE_DIR", str(tmp_path)), showing_progress():
            compile_and_call()
        assert (": 1 kernels" in capsys.readouterr().err) == shown


def test_no_writable_folder(compile_and_call, tmp_path, zero_log, monkeypatch):
    (blocked := tmp_path / "__pycache__").touch()  # A file stops root too.
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    with patch.object(numba.config, "CACHE_DIR", str(blocked)):
        assert compile_and_call() == compile_and_call() == 42
    [warning] = zero_log.messages
    assert "Set NUMBA_CACHE_DIR" in warning
