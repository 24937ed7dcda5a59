"""Our Triton kernels."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.cuda.arguments import BATCH, KERNELS, WIDTHS
from vllm_plugin_zero.cpu.kernels import round as numba_kernels
from vllm_plugin_zero.cuda import kernels as triton_kernels


def copy_to(device, args):
    return type(args)(
        *(a.to(device, copy=True) if torch.is_tensor(a) else a for a in args)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", KERNELS)
def test_each_kernel_equals_its_numba_twin(name, width):
    for seed in range(6):
        torch.manual_seed(seed)
        before = KERNELS[name](width)
        expected, actual = (
            copy_to("cpu", before),
            copy_to("cuda", before),
        )
        getattr(numba_kernels, name)[BATCH](*expected)
        getattr(triton_kernels, name)(BATCH, actual)
        torch.testing.assert_close(copy_to("cpu", actual)._asdict(), expected._asdict())
        with pytest.raises(AssertionError):
            torch.testing.assert_close(before, expected)


@pytest.mark.cuda_compile
def test_kernels_compile_without_spills(tmp_path):
    # The interpreter is chosen as Triton is imported, so this needs its own process.
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.cuda.compile"]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    usage = json.loads(result.stdout)
    assert len(usage) == 3 * len(KERNELS) * len(WIDTHS)
    assert {
        name: used for name, used in usage.items() if used["STACK"] or used["LOCAL"]
    } == {}
