"""A kernel cache that cannot be used costs only time."""

import runpy
from unittest.mock import patch

import numba
import pytest

from vllm_plugin_zero.cpu.kernels.compiler import compile_native


@pytest.fixture
def compile_and_call(tmp_path):
    source = tmp_path / "kernel.py"
    source.write_text("def double(x):\n    return 2 * x\n")
    function = runpy.run_path(str(source), run_name=__name__)["double"]
    return lambda: compile_native(function, "int64(int64)").ctypes(21)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_corrupt_cache(compile_and_call, tmp_path, zero_log, pattern):
    with patch.object(numba.config, "CACHE_DIR", str(tmp_path / "cache")):
        assert compile_and_call() == 42
        [file] = (tmp_path / "cache").rglob(pattern)
        file.write_bytes(file.read_bytes()[:40])
        assert compile_and_call() == 42
    assert "without Numba's disk cache" in zero_log.text


def test_no_writable_folder(compile_and_call, tmp_path, zero_log, monkeypatch):
    (blocked := tmp_path / "__pycache__").touch()  # A file stops root too.
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    with patch.object(numba.config, "CACHE_DIR", str(blocked)):
        assert compile_and_call() == 42
    assert "without Numba's disk cache" in zero_log.text
