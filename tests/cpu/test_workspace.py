"""No kernel's stack grows with the model or the input."""

import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest
import torch
from numba.core.errors import TypingError

from vllm_plugin_zero.cpu.kernels.launch import kernel
from vllm_plugin_zero.cpu.kernels.pointers import address_of, scratch
from vllm_plugin_zero.cpu.kernels.workspace import workspace

# An overflow kills the process, so this runs in one of its own.
ON_A_SMALL_STACK = """
import threading
from concurrent.futures import ThreadPoolExecutor
import torch
from vllm_plugin_zero.cpu.kernels.pointwise import rms_norm
from vllm_plugin_zero.cpu.kernels.sampling import truncate

def work(size):
    logits = torch.zeros(4, size)
    logits[:, 7] = 30
    kept = truncate(logits, None, torch.full((4,), 0.5)).isfinite().nonzero()
    assert kept.tolist() == [[row, 7] for row in range(4)]
    normed, _ = rms_norm(torch.ones(size), 0.0, torch.full((4, size), 2.0))
    assert normed.unique().tolist() == [1]

work(8)  # The compiler needs a larger stack.
threading.stack_size(1 << 18)
ThreadPoolExecutor().submit(work, 262144).result()
"""


def test_a_large_vocabulary_fits_a_small_stack():
    subprocess.run([sys.executable, "-c", ON_A_SMALL_STACK], check=True)


def test_a_kernel_cannot_size_its_stack_by_an_argument():
    @kernel
    def grows(start, stop, size):
        scratch(size, np.float32)[0] = 0

    with pytest.raises(TypingError, match="scratch needs a constant size"):
        grows[1](4)


@kernel
def _fill(start, stop, address, count):
    memory = workspace(count, np.int64)
    for i in range(count):
        memory[i] = i
    address[0] = address_of(memory)


def fill(count):
    _fill[1](address := torch.zeros(1, dtype=torch.int64), count)
    return address.item()


def test_a_thread_has_its_own_workspace_until_it_ends():
    mine, theirs = fill(1000), []
    assert mine % 64 == 0
    assert fill(10) == mine
    before, size = psutil.Process().memory_info().rss, 1 << 26
    for _ in range(6):
        thread = threading.Thread(
            target=lambda: theirs.extend([fill(size // 16), fill(size // 8)])
        )
        thread.start()
        thread.join()
    assert len(theirs) == 12
    assert mine not in theirs
    assert psutil.Process().memory_info().rss - before < 2 * size
