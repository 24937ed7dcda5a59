"""The recorder is as strict as CUDA graph capture."""

import pytest
import torch
from vllm.triton_utils import tl, triton

from vllm_plugin_zero.cpu.kernels.linear import linear
from vllm_plugin_zero.cpu.recorder import RecordingError, record
from vllm_plugin_zero.cpu.scratch_pool import ScratchPool

pytestmark = pytest.mark.cpu


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


def test_nothing_runs_until_the_replay_and_then_no_python():
    x, weight, calls = torch.ones(1, 2), torch.tensor([[1.0, 1], [0, 1]]), []

    def step():
        calls.append(1)
        x.copy_(torch.cat(linear(x, weight).chunk(2, dim=1), dim=1) + 1)

    replay = record(step, ScratchPool())
    assert x.tolist() == [[1, 1]]
    replay(3)
    assert x.tolist() == [[10, 4]]
    assert len(calls) == 1


def test_a_replay_keeps_to_the_addresses_and_branches_that_it_saw():
    state, out = {"input": torch.ones(1, 1), "double": False}, torch.zeros(1, 1)
    one = torch.ones(1, 1)

    def step():
        out.copy_(linear(state["input"], one) * (2 if state["double"] else 1))

    replay = record(step, ScratchPool())
    state["input"].fill_(5)
    state.update(input=torch.full((1, 1), 9.0), double=True)
    replay()
    assert out.item() == 5


@triton.jit
def increment(pointer):
    tl.store(pointer, tl.load(pointer) + 1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0].item(),
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: int(x.sum()),
        lambda x: 1 if x.any() else 0,
        lambda x: torch.equal(x, x),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: increment[(1,)](x),
    ],
)
def test_what_a_graph_could_not_hold_raises(function):
    x = torch.ones(3)
    with pytest.raises(RecordingError):
        record(lambda: function(x), ScratchPool())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_widening_replays_natively(dtype):
    logits, outputs = torch.zeros(2, 37, dtype=dtype), []
    recording = record(
        lambda: outputs.append(logits.to(torch.float32, copy=True)), ScratchPool()
    )
    logits.normal_()
    recording()
    assert recording.is_native
    assert torch.equal(outputs[0], logits.float())


def test_kernels_alone_replay_natively_in_reused_memory():
    pool, x, weight = ScratchPool(), torch.ones(1, 256), torch.eye(256) * 2
    outputs = []

    def chain():
        value = x
        for _ in range(20):
            value = linear(value, weight)
        outputs.append(value)

    recording = record(chain, pool)
    recording()
    assert recording.is_native
    assert outputs[0].unique().item() == 2**20
    assert pool.nbytes == 2 * x.nbytes
