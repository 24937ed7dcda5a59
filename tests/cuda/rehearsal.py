"""Runs the CUDA device under a real engine on the CPU, with and without planted faults.

vLLM's Triton kernels, its Triton attention and our own run in Triton's interpreter.
That needs a process in which no stand-in has replaced them, so this is a script:
`python -m tests.cuda.rehearsal MODEL RESULTS.json`.
"""

import json
import multiprocessing
import sys
from collections import deque
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from tests.cuda.late_gpu import Event, gpu
from tests.cuda.requests import PLAIN, PROMPTS, REQUESTS, ROUNDS
from tests.engines import Engine, greedy
from vllm_plugin_zero.cpu import worker as cpu_worker
from vllm_plugin_zero.cpu.stand_ins import STAND_INS
from vllm_plugin_zero.cuda.device import CudaDevice
from vllm_plugin_zero.cuda.worker import ZeroCudaRunner
from vllm_plugin_zero.engine import sampling
from vllm_plugin_zero.engine.messages import BurstPlan, get_plan
from vllm_plugin_zero.executor.burst import HostSlot

MOST_STEPS = 12  # A broken engine may never finish.
NGRAM = {"method": "ngram", "num_speculative_tokens": 1, "prompt_lookup_min": 1}


class Runner(ZeroCudaRunner):
    def __init__(self, vllm_config, cpu_device):
        device = CudaDevice(torch.device("cpu"), vllm_config)
        device.host_buffer = gpu.host_buffer
        device.use_dedicated_stream()
        super().__init__(vllm_config, device)

    def start_executor(self, *blocker):
        if blocker:
            return super().start_executor(*blocker)
        # The CPU worker calls this directly; the CUDA one gets here by capturing.
        self.cudagraph_manager.pool = 0, 0
        self.cudagraph_manager.capture_stream = torch.cuda.Stream()
        with patch.object(self.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL):
            self.capture_model()

    def execute_model(self, step, *args, **kwargs):
        bursts = isinstance(get_plan(step), BurstPlan)
        if not bursts:  # A stock step runs at once here, so what is queued goes first.
            gpu.current.synchronize()
        with gpu.delaying() if bursts else nullcontext():
            return super().execute_model(step, *args, **kwargs)


def rerecord(engine):
    executor = engine.runner.executor
    executor.context.follow_prefill()
    with torch.inference_mode(), executor.device.recording():
        for shape in list(executor._replays):
            executor._record(shape)


@contextmanager
def recorded_with(engine, draw):
    """Put `draw(the real one, its arguments)` into the recorded rounds."""
    real, executor = sampling.gumbel_sample, engine.runner.executor
    with patch.dict(executor._replays):
        with patch.object(
            sampling, "gumbel_sample", lambda *args, **kw: draw(real, list(args), kw)
        ):
            rerecord(engine)
        yield


def host_read(engine):
    def draw(real, args, kwargs):
        args[2].max().item()
        return real(*args, **kwargs)

    return recorded_with(engine, draw)


def host_branch(engine):
    def draw(real, args, kwargs):
        if not engine.runner.sampler.sampling_states.temperature.np.any():
            return args[0].argmax(-1)
        return real(*args, **kwargs)

    engine.runner.sampler.sampling_states.temperature.np[:] = 0  # As at start-up.
    return recorded_with(engine, draw)


def stale_address(engine):
    def draw(real, args, kwargs):
        args[2] = engine.runner.sampler.sampling_states.temperature.gpu
        return real(*args, **kwargs)

    # A recording keeps one buffer of the pool, and the next admission fills another.
    engine.generate(PROMPTS, greedy(1))
    return recorded_with(engine, draw)


def rerecorded(engine):
    return recorded_with(engine, lambda real, args, kwargs: real(*args, **kwargs))


def event_before_the_copy(engine):
    submit = CudaDevice.submit

    def early(device, work, follows):
        wait = submit(device, lambda: None, follows)
        work()
        return wait

    return patch.object(CudaDevice, "submit", early)


def event_on_the_default_stream(engine):
    record = Event.record
    return patch.object(Event, "record", lambda event: record(event, gpu.default))


def one_slot(engine):
    executor = engine.runner.executor
    return patch.object(executor, "_slots", deque([executor._slots[0]]))


@contextmanager
def one_slot_reused_at_once(engine):
    with one_slot(engine), patch.object(HostSlot, "drain"):
        yield


def steps_on_a_new_thread(engine):
    gpu.current.synchronize()
    gpu.current = gpu.default
    return nullcontext()


# Each with the requests that it is tried on.
HARMLESS = {rerecorded: "sampled", one_slot: "greedy", steps_on_a_new_thread: "greedy"}
FAULTS = {
    host_read: "sampled",
    host_branch: "sampled",
    stale_address: "sampled",
    one_slot_reused_at_once: "greedy",
    event_before_the_copy: "greedy",
    event_on_the_default_stream: "greedy",
}


def attempt(engine, requests, change=nullcontext):
    gpu.most_queued_rounds = 0
    front, tokens = engine.llm.llm_engine, [None] * len(PROMPTS)
    with change(engine), engine.counting():
        for index, params in enumerate(REQUESTS[requests]):
            front.add_request(str(index), {"prompt_token_ids": PROMPTS[index]}, params)
        for _ in range(MOST_STEPS):
            for output in front.step():
                tokens[int(output.request_id)] = list(output.outputs[0].token_ids)
    return engine.stats | {
        "requests": requests,
        "tokens": tokens,
        "most_queued_rounds": gpu.most_queued_rounds,
        "on_default_stream": gpu.current is gpu.default,
    }


def in_a_fork(function, *args):
    """Keeps a fault's damage from the next attempt."""
    ours, theirs = multiprocessing.Pipe(duplex=False)

    def run():
        try:
            theirs.send(function(*args))
        except Exception as error:
            theirs.send({"error": repr(error)})

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    theirs.close()
    result = ours.recv()
    child.join()
    return result


def rehearse(model):
    env = {"VLLM_ZERO_NO_THREAD": "1", "VLLM_ZERO_MAX_ROUNDS": str(ROUNDS)}
    options = {"env": env, "max_num_seqs": 2, "max_model_len": 32}
    results = {}
    with Engine(model, speculative_config=NGRAM, **options) as engine:
        results["ngram"] = attempt(engine, "repetitive")
    with Engine(model, **options) as engine:
        results["backend"] = engine.runner.attn_groups[0][0].backend.get_name()
        results |= {name: attempt(engine, name) for name in PLAIN}
        for change, requests in (HARMLESS | FAULTS).items():
            results[change.__name__] = in_a_fork(attempt, engine, requests, change)
    return results


if __name__ == "__main__":
    for name in [name for name in STAND_INS if "topk_topp" not in name]:
        del STAND_INS[name]  # Only vLLM's top-k kernel fails in the interpreter.
    backend = AttentionBackendEnum.TRITON_ATTN.get_path()
    with (
        gpu.installed(),
        patch.object(cpu_worker, "ZeroModelRunner", Runner),
        patch.object(cpu_worker.ZeroCpuWorker, "_serve_warm_up_requests"),
        patch.object(
            type(current_platform), "get_attn_backend_cls", return_value=backend
        ),
    ):
        Path(sys.argv[2]).write_text(json.dumps(rehearse(sys.argv[1])))
