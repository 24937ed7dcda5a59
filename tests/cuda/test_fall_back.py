"""Start-up stops with the cause where stock steps could not run after a failure."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce

from tests.cuda.engines import UNCOMPILED, cuda_engine
from tests.cuda.forks import in_a_fork
from vllm_plugin_zero.cuda import device
from vllm_plugin_zero.stages.core.forward import Forward
from vllm_plugin_zero.worker.ranks import RankFailure

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


def start_with(model, in_a_capture):
    run = Forward.run

    def changed(stage, state):
        run(stage, state)
        if torch.cuda.is_current_stream_capturing():
            in_a_capture(state.logits)

    with patch.object(Forward, "run", changed):
        engine = cuda_engine(model, bursts=False, max_num_seqs=1, **UNCOMPILED)
    return f"started with {engine.runner.blocker}"


def test_a_replay_that_faults(llama):
    def read_outside(logits):
        logits[torch.full([1], 1 << 30, device="cuda")]

    error, _ = in_a_fork(start_with, llama, read_outside)
    assert "recording failed" in error and "out of bounds" in error
    assert "the GPU has faulted" in error and "VLLM_ZERO_OVERHEAD=0" in error


def test_a_capture_that_fails_on_another_rank(llama):
    """The mock has one GPU. This all-reduce lacks peers, and raises if it registers."""
    all_reduce, capture = object.__new__(CustomAllreduce), device.graph_capture
    all_reduce.disabled = all_reduce.mnnvl_only = False

    @contextmanager
    def with_all_reduce(*args):
        with capture(*args) as context, all_reduce.capture():
            yield context

    failure = RankFailure("rank 1 failed with OutOfMemoryError()")
    with (
        patch.object(device, "graph_capture", with_all_reduce),
        patch.object(device.CudaDevice, "record", side_effect=failure),
    ):
        error, _ = in_a_fork(start_with, llama, None)
    assert "rank 1 failed with OutOfMemoryError" in error
    assert "VLLM_ZERO_OVERHEAD=0" in error
