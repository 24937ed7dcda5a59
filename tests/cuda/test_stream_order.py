"""Bursts on a device that runs all work as late as CUDA allows, with planted faults."""

from collections import deque
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import pytest
import torch

from tests import faults
from tests.cuda.engines import PROMPTS, UNCOMPILED, cuda_engine
from tests.cuda.forks import in_a_fork
from tests.engines import greedy
from vllm_plugin_zero.cuda.device import CudaDevice
from vllm_plugin_zero.executor.burst import HostSlot
from vllm_plugin_zero.stages.core import sample

pytestmark = [pytest.mark.gpu, pytest.mark.mock_gpu]
# The first request leaves early, so the batch changes between queued bursts.
PARAMS = [greedy(4, temperature=1.5, seed=1), greedy(9, temperature=0.9, seed=2)]
MOST_STEPS = 14  # A broken engine may never finish.


@pytest.fixture(scope="module")
def engine(llama):
    env = {"VLLM_ZERO_NO_THREAD": "1", "VLLM_ZERO_MAX_ROUNDS": "2"}
    with cuda_engine(llama, env=env, max_num_seqs=2, **UNCOMPILED) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(engine):
    with engine.stock_steps():
        return [answer.tokens for answer in engine.generate(PROMPTS[:2], PARAMS)]


def decode_late(engine, change):
    """Returns the tokens, and the most bursts that were ever queued."""
    from tests.mock_gpu.native import running_late

    front, executor = engine.llm.llm_engine, engine.runner.executor
    tokens, queued, launch = [None, None], [0], executor.launch

    def counting_launch(*args):
        burst = launch(*args)
        queued.append(
            sum(s.burst is not None and not s.burst._result for s in executor._slots)
        )
        return burst

    with (
        change(engine),
        running_late(),
        patch.object(executor, "launch", counting_launch),
    ):
        for index, params in enumerate(PARAMS):
            front.add_request(str(index), {"prompt_token_ids": PROMPTS[index]}, params)
        for _ in range(MOST_STEPS):
            for output in front.step():
                tokens[int(output.request_id)] = list(output.outputs[0].token_ids)
    return tokens, max(queued)


def recorded_with(engine, draw):
    """Put `draw(the real one, its arguments)` into the recorded rounds."""
    real, executor = sample.gumbel_sample, engine.runner.executor
    with (
        patch.object(sample, "gumbel_sample", lambda *a, **k: draw(real, list(a), k)),
        torch.inference_mode(),
        executor.device.recording(),
    ):
        for shape in list(executor.recordings.by_shape):
            executor.recordings.record([shape])
    return nullcontext()


def rerecorded(engine):
    return recorded_with(engine, lambda real, args, kwargs: real(*args, **kwargs))


def host_branch(engine):
    temperature = engine.runner.sampler.sampling_states.temperature.np

    def draw(real, args, kwargs):
        return real(*args, **kwargs) if temperature.any() else args[0].argmax(-1)

    temperature[:] = 0
    return recorded_with(engine, draw)


def stale_address(engine):
    def draw(real, args, kwargs):
        args[2] = engine.runner.sampler.sampling_states.temperature.gpu
        return real(*args, **kwargs)

    # A recording keeps one buffer of vLLM's pool, and the next admission fills another.
    engine.generate(PROMPTS[:2], greedy(1))
    return recorded_with(engine, draw)


def event_before_the_copy(engine):
    submit = CudaDevice.submit

    def early(device, work, waits):
        wait = submit(device, lambda: None, waits)
        work()
        return wait

    return patch.object(CudaDevice, "submit", early)


def event_on_the_default_stream(engine):
    record = torch.cuda.Event.record
    default = torch.cuda.default_stream()
    return patch.object(
        torch.cuda.Event, "record", lambda event, stream=default: record(event, stream)
    )


def one_slot(engine):
    executor = engine.runner.executor
    return patch.object(executor, "_slots", deque([executor._slots[0]]))


@contextmanager
def one_slot_reused_at_once(engine):
    with one_slot(engine), patch.object(HostSlot, "drain"):
        yield


def test_a_burst_is_queued_before_the_last_has_run(engine, expected):
    assert in_a_fork(decode_late, engine, nullcontext) == ((expected, 2), "")


@pytest.mark.parametrize("change", [rerecorded, one_slot])
def test_a_harmless_change_keeps_the_tokens(engine, expected, change):
    (tokens, queued), complaints = in_a_fork(decode_late, engine, change)
    assert (tokens, complaints) == (expected, "")
    assert queued > 0


@pytest.mark.parametrize(
    "fault",
    [
        host_branch,
        stale_address,
        one_slot_reused_at_once,
        event_before_the_copy,
        event_on_the_default_stream,
    ],
)
def test_a_planted_fault_is_noticed(engine, expected, fault):
    result, complaints = in_a_fork(decode_late, engine, fault)
    if isinstance(result, str):  # The host ran so far ahead that a kernel read garbage.
        assert "faulted" in complaints
    else:
        assert result[0] != expected


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(faults.host_read, "recording failed"), (faults.wrong_logits, "self-check failed")],
)
def test_start_up_catches_a_wrong_round(llama, expected, fault, reason):
    def start_and_decode():
        options = UNCOMPILED | {"kv_cache_memory_bytes": None, "max_num_seqs": 2}
        with fault():
            engine = cuda_engine(llama, bursts=False, **options)
        answers = engine.generate(PROMPTS[:2], PARAMS)
        return [answer.tokens for answer in answers], engine.stats["fallbacks"]

    assert in_a_fork(start_and_decode)[0] == (expected, {reason: 8})
