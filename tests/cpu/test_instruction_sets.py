"""Instruction sets that this processor may lack. Each needs a process of its own."""

import os
import platform
import subprocess
import sys

import pytest

from vllm_plugin_zero.cpu.kernels.vectors import FEATURES

OTHER_WIDTH = """
import sys, pytest
from vllm_plugin_zero.cpu.kernels import vectors
vectors.LANES = 24 - vectors.LANES  # LLVM splits vectors that are too wide for the host.
sys.exit(pytest.main(["--noconftest", "tests/cpu/test_kernels.py", "-k", "bfloat16"]))
"""
# Runs the products if the host can, and otherwise only compiles them.
PRODUCTS = """
import sys, torch
from vllm_plugin_zero.cpu.kernels import launch, linear
from vllm_plugin_zero.cpu.kernels.quantized import layout, linear as packed
from tests.cpu.test_quantized_kernels import test_products_are_exact

if sys.argv[1] == "run":
    for bits in (4, 8):
        test_products_are_exact(bits, 150, 256, 2, False)
launch.recorder.set(lambda *call: None)
x = torch.ones(5, 32)
packed.packed_linear(x, layout.pack(x.byte(), 4, x[:, :1]))
linear.linear(x.bfloat16(), x.bfloat16())
for kernel in (packed._multiply, linear._panels):
    for version in kernel._versions.values():
        print(version._library.get_asm_str())
"""
_AVX2 = "avx avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512vl evex512"
# The features, the register that products should use, and their instructions.
INSTRUCTION_SETS = {
    "SSE2": ("sse2", "%xmm", ["mulps"]),
    "AVX2": (_AVX2, "%ymm", ["vpmaddubsw", "vfmadd"]),
    "AVX-VNNI": (f"{_AVX2} avxvnni", "%ymm", ["{vex}\tvpdpbusd"]),
    "AVX-512": (_AVX512, "%zmm", ["vpmaddubsw", "vfmadd"]),
    "AVX-512 BF16": (
        f"{_AVX512} avx512vnni avx512bf16",
        "%zmm",
        ["vpdpbusd", "vdpbf16ps"],
    ),
}


def run(script, *arguments, **env):
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
def test_kernels_are_right_at_the_other_width(tmp_path):
    assert " passed" in run(OTHER_WIDTH, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86-64")
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_products_use_the_hosts_instructions(tmp_path, name):
    features, register, instructions = INSTRUCTION_SETS[name]
    code = run(
        PRODUCTS,
        "run" if set(features.split()) <= FEATURES else "compile",
        NUMBA_CPU_NAME="x86-64",
        NUMBA_CPU_FEATURES=",".join(f"+{feature}" for feature in features.split()),
        NUMBA_CACHE_DIR=str(tmp_path),
    )
    for instruction in instructions:
        lines = [line for line in code.splitlines() if instruction in line]
        assert lines, instruction
        assert all(register in line for line in lines), instruction
