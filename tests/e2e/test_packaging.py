"""A wheel built from the checkout works outside of it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Triton comes first here, as it does in many scripts.
SCRIPT = """
import sys, triton.language, transformers, vllm_plugin_zero
from vllm import LLM, SamplingParams

assert vllm_plugin_zero.__file__.startswith(sys.argv[2]), vllm_plugin_zero.__file__
# The second engine's sampler needs Triton's interpreter.
for options in ({}, {"use_fp64_gumbel": True, "enforce_eager": True}):
    llm = LLM(sys.argv[1], max_num_seqs=4, gpu_memory_utilization=0.2, **options)
    llm.generate("hello", SamplingParams(max_tokens=9, ignore_eos=True))
    [stats] = llm.collective_rpc("zero_stats")
    assert stats["burst_tokens"] >= 8, stats
    del llm
"""


@pytest.mark.slow
def test_the_wheel_runs_two_engines(llama, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build")
    )
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, source], check=True)
    [wheel] = tmp_path.glob("vllm_plugin_zero-*-py3-none-any.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    installed = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"vllm_plugin_zero", "bin"}
    assert (site / "bin/vllm-zero").exists()

    # The other tests have compiled the same kernels, whose keys hold no path.
    for kernel in ROOT.glob("vllm_plugin_zero/**/__pycache__/*.nb[ci]"):
        (folder := site / kernel.parent.relative_to(ROOT)).mkdir(exist_ok=True)
        shutil.copy(kernel, folder)

    inherited = ("TRITON_INTERPRET", "VLLM_ENABLE_V1_MULTIPROCESSING")
    env = {name: value for name, value in os.environ.items() if name not in inherited}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, llama, site],
        env=env | {"PYTHONPATH": str(site)},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
