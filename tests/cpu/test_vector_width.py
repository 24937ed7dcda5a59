"""Vector widths that this processor may lack. Each needs a process of its own."""

import os
import platform
import subprocess
import sys

import pytest

KERNEL_TESTS = """
import sys, pytest
from vllm_plugin_zero.cpu.kernels import vectors
vectors.LANES = 24 - vectors.LANES  # LLVM splits vectors that are too wide for the host.
sys.exit(pytest.main(["--noconftest", "tests/cpu/test_kernels.py", "-k", "bfloat16"]))
"""
ASSEMBLY = """
from numba import cfunc, types
from vllm_plugin_zero.cpu.kernels.linear import _panels
floats, halves = types.CPointer(types.float32), types.CPointer(types.uint16)
n = types.int64
signature = types.void(n, n, halves, floats, n, halves, n, floats, n, n, n)
print(cfunc(signature)(_panels.function)._library.get_asm_str())
"""


def run(script, **env):
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_kernels_are_right_at_the_other_width(tmp_path):
    assert " passed" in run(KERNEL_TESTS, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86-64")
def test_an_avx512_host_gets_512_bit_products():
    features = "+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+evex512"
    code = run(ASSEMBLY, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES=features)
    products = [line for line in code.splitlines() if "vfmadd" in line]
    assert products
    assert all("%zmm" in line for line in products)
