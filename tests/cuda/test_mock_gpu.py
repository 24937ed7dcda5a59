"""The mock refuses what CUDA refuses, and never skips a kernel."""

from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.cuda.forks import in_a_fork

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]


def on_a_side_stream(x, join=True):
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        x.add_(1)
    if join:
        main.wait_stream(side)


def on_the_default_stream(x):
    with torch.cuda.stream(torch.cuda.default_stream()):
        x.add_(1)


def capture_and_replay(work):
    x, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work(x.add_(1))
    before = x.item()
    graph.replay()
    graph.replay()
    return before, x.item()


def test_a_graph_runs_only_when_it_is_replayed():
    assert capture_and_replay(on_a_side_stream) == (0, 4)


@pytest.mark.parametrize(
    ("work", "complaint"),
    [
        (lambda x: x.item(), "the host waited for a capturing stream"),
        (lambda x: torch.cuda.synchronize(), "waited for the device in a capture"),
        (lambda x: on_a_side_stream(x, join=False), "a stream was not joined"),
        (lambda x: torch.cuda.current_stream().record_event().query(), "captured event"),
        (on_the_default_stream, "ran outside the capture"),
    ],
)
def test_the_rules_of_capture(work, complaint):
    assert complaint in in_a_fork(capture_and_replay, work)[1]


def replay_after_freeing_the_workspace():
    """If this stops faulting, `CudaDevice` need no longer keep its graphs."""
    x, stream = torch.ones(8, 8, device="cuda"), torch.cuda.Stream()
    graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
    with torch.cuda.stream(stream):
        x @ x  # Allocates the stream's workspace.
    for index in range(2):
        with torch.cuda.graph(graphs[index], stream=stream):
            x @ x
    graphs[0].replay()
    del graphs[1]
    torch.cuda.empty_cache()
    errors = []
    for call in (graphs[0].replay, torch.cuda.synchronize, x.cos, x.cpu):
        with pytest.raises(RuntimeError) as error:
            call()
        errors.append(str(error.value))
    return errors


def test_a_product_faults_on_a_freed_workspace_and_the_fault_is_sticky():
    errors, _ = in_a_fork(replay_after_freeing_the_workspace)
    assert ["on a workspace that was freed" in error for error in errors] == [True] * 4


def test_a_kernel_without_a_twin_fails():
    from tests.mock_gpu.twins import TWINS

    x = torch.ones(1, 16, device="cuda")
    with patch.dict(TWINS, clear=True):
        error, complaint = in_a_fork(torch.ops._C.silu_and_mul, x[:, :8].clone(), x)
    assert "has no twin" in error
    assert "silu_and_mul" in complaint
    error, complaint = in_a_fork(_disable_current_modes()(x.cos))
    assert "was launched with no twin" in error
    assert "cos" in complaint


def test_late_work_waits_for_the_host():
    from tests.mock_gpu.native import running_late

    x, host = torch.ones(1, device="cuda"), torch.zeros(1, pin_memory=True)
    with running_late():
        host.copy_(x + 1, non_blocking=True)
        event = torch.cuda.current_stream().record_event()
        assert host.item() == 0
        event.synchronize()
        assert host.item() == 2
