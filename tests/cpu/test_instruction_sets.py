"""Instruction sets that this processor may lack. Each needs a process of its own."""

import os
import platform
import re
import subprocess
import sys

import pytest

from vllm_plugin_zero.cpu.kernels.vectors import FEATURES

# With 16 lanes, bfloat16 is multiplied in pairs, here by a twin of the instruction.
OTHER_WIDTH = """
import sys, pytest
from vllm_plugin_zero.cpu.kernels import vectors

def add_pairs(builder, sums, a, b):
    for half in (lambda v: builder.and_(v, v.type(-1 << 16)),
                 lambda v: builder.shl(v, v.type(16))):
        factors = (builder.bitcast(half(v), sums.type) for v in (a, b))
        sums = builder.fadd(sums, builder.fmul(*factors))
    return sums

vectors.LANES = 24 - vectors.LANES  # LLVM splits vectors that are too wide for the host.
vectors.HAS_BFLOAT16_PAIRS, vectors._add_pairs = vectors.LANES == 16, add_pairs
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
PROMPT = """
import torch
from vllm_plugin_zero.cpu.kernels import attention, launch, linear, tall

launch.recorder.set(lambda *call: None)
x, ids = torch.ones(64, 64).bfloat16(), torch.zeros(1, 2).int()
linear.linear(x, x)
attention.attend(x[None], x[None], x.view(1, 1, 32, 128), ids, ids[0], ids[0], 1)
kernels = tall._multiply_panels, attention._attend
versions = (version for kernel in kernels for version in kernel._versions.values())
print(*(version._library.get_asm_str() for version in versions), sep="KERNEL")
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


def assembly(script, features, cache):
    return run(
        script,
        "run" if set(features.split()) <= FEATURES else "compile",
        NUMBA_CPU_NAME="x86-64",
        NUMBA_CPU_FEATURES=",".join(f"+{feature}" for feature in features.split()),
        NUMBA_CACHE_DIR=str(cache),
    )


on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for x86-64")


@pytest.mark.slow
@on_x86
def test_a_prompts_pairs_are_summed_in_registers(tmp_path):
    code = assembly(PROMPT, INSTRUCTION_SETS["AVX-512 BF16"][0], tmp_path)
    for kernel in code.split("KERNEL"):
        blocks = re.split(r"\n\.LBB\w+:|\n\tj\w+\t", kernel)
        loops = [block for block in blocks if block.count("vdpbf16ps") >= 24]
        assert loops
        assert not any(re.search(r"\(%rsp\).*%zmm|%zmm.*\(%rsp\)", b) for b in loops)


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_products_use_the_hosts_instructions(tmp_path, name):
    features, register, instructions = INSTRUCTION_SETS[name]
    code = assembly(PRODUCTS, features, tmp_path)
    for instruction in instructions:
        lines = [line for line in code.splitlines() if instruction in line]
        assert lines, instruction
        assert all(register in line for line in lines), instruction
