"""Our Triton kernels."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.cuda.arguments import KERNELS, WIDTHS, launcher
from vllm_plugin_zero.stages.drafters.text import Text


def copy_to(device, args):
    return tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), args)


def tensors(args):
    """Only a GPU keeps a copy of the text."""
    args = [a._replace(copy=None) if isinstance(a, Text) else a for a in args]
    return [leaf for leaf in tree_leaves(copy_to("cpu", args)) if torch.is_tensor(leaf)]


@pytest.mark.gpu
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("module", "name"), KERNELS)
def test_each_kernel_equals_its_numba_twin(module, name, width):
    for seed in range(4):
        torch.manual_seed(seed)
        before, after = KERNELS[module, name](width), {}
        for device in ("cpu", "cuda"):
            launcher(device, module, name, width)(*(args := copy_to(device, before)))
            after[device] = tensors(args)
        torch.testing.assert_close(after["cuda"], after["cpu"])
        with pytest.raises(AssertionError):
            torch.testing.assert_close(tensors(before), after["cpu"])


@pytest.mark.slow
@pytest.mark.cuda_compile
def test_kernels_compile_without_spills(tmp_path):
    # The interpreter is chosen as Triton is imported, so this needs its own process.
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.cuda.compile"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    usage = json.loads(result.stdout)
    assert len(usage) >= 3 * 2 * len(KERNELS)
    assert {
        name: used for name, used in usage.items() if used["STACK"] or used["LOCAL"]
    } == {}
