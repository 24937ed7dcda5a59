"""Traffic for the timed mock GPU, whose scripted model ends each answer unforeseen."""

import gc
import random
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks import common, schemas

SHORTEST, LONGEST, STOP = 32, 288, 2
Request = tuple[dict[str, Any], Any, Any]  # A prompt, its parameters and its adapter.


class Traffic(NamedTuple):
    rate: float | None  # Poisson arrivals in a second, or None for one offline batch.
    requests: int
    prompt_len: int = 128
    sampling: Mapping[str, float] = {"temperature": 0}
    schema_share: float = 0.0
    adapter: str | None = None  # A folder. Half of the requests use it.
    prefills_synchronise: bool = False


def kv_blocks(llm: Any) -> int:
    return llm.llm_engine.vllm_config.cache_config.num_gpu_blocks


def host_step_seconds(llm: Any) -> float:
    """The host's time for a step of 32 decoding requests, on a device that takes none."""
    from vllm.sampling_params import SamplingParams

    def seconds(tokens: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": [5]}] * 32, params, use_tqdm=False)
        return time.perf_counter() - start

    common.rpc(llm, "start_charging", 0)
    return float(np.median([(seconds(90) - seconds(10)) / 80 for _ in range(5)]))


def offer(
    llm: Any, traffic: Traffic, slowdown: float, seed: int, head_share: float = 1
) -> dict[str, float]:
    """For `EngineProcess.call`. Times are those of a host `slowdown` times as fast."""
    gc.freeze()  # As `vllm serve` does, or a collection stops all clients for 0.5 s.
    rng, front = random.Random(seed), llm.llm_engine
    requests = [_request(llm, rng, traffic) for _ in range(traffic.requests)]
    common.rpc(llm, "start_charging", slowdown, traffic.prefills_synchronise, head_share)
    llm.reset_prefix_cache()
    busy, start = common.rpc(llm, "busy_seconds"), time.perf_counter()
    if traffic.rate is None:
        prompts, params, _ = map(list, zip(*requests, strict=True))
        outputs = llm.generate(prompts, params, use_tqdm=False)
        lengths, waits = np.array([len(o.outputs[0].token_ids) for o in outputs]), {}
    else:
        gaps = [slowdown * rng.expovariate(traffic.rate) for _ in requests]
        lengths, chunks = _stream(front, requests, start + np.cumsum(gaps))
        # The first quarter meets an engine that is still filling up.
        waits = _waits([1e3 * times / slowdown for times in chunks[len(chunks) // 4 :]])
        waits["median_tokens"] = np.median(lengths[len(chunks) // 4 :])
    seconds = time.perf_counter() - start
    figures = waits | {
        "seconds": seconds / slowdown,
        "idle": 1 - (common.rpc(llm, "busy_seconds") - busy) / seconds,
        "tokens": lengths.sum(),
        "context": lengths @ (traffic.prompt_len + lengths / 2),
    }
    return {name: float(value) for name, value in figures.items()}


def _request(llm: Any, rng: random.Random, traffic: Traffic) -> Request:
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    structured = rng.random() < traffic.schema_share
    length, adapter = rng.randint(SHORTEST, LONGEST), None
    if structured:  # The scripted model recites the prompt.
        answer = schemas.orders_answer(rng.randrange(900))
        prompt = llm.get_tokenizer().encode(answer)[: max(length, traffic.prompt_len)]
        structure = StructuredOutputsParams(json=schemas.ORDERS)
        end = {"max_tokens": length, "structured_outputs": structure}
    else:  # It stops after as many tokens as the prompt's first id says.
        prompt = [length, *rng.choices(range(1000), k=traffic.prompt_len - 1)]
        end = {"max_tokens": 512, "stop_token_ids": [STOP], "ignore_eos": True}
    if traffic.adapter and rng.random() < 0.5:
        adapter = LoRARequest("adapter", 1, traffic.adapter)
    params = SamplingParams(**traffic.sampling, **end)
    return {"type": "token", "prompt_token_ids": prompt}, params, adapter


def _stream(
    front: Any, requests: list[Request], due: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each answer's length, and the times of its chunks since its request was due."""
    from vllm.sampling_params import RequestOutputKind

    coming, lengths = deque(range(len(requests))), np.zeros(len(requests), int)
    chunks: list[list[float]] = [[] for _ in requests]
    while coming or front.has_unfinished_requests():
        while coming and due[coming[0]] <= time.perf_counter():
            prompt, params, adapter = requests[index := coming.popleft()]
            params.output_kind = RequestOutputKind.DELTA
            front.add_request(str(index), prompt, params, lora_request=adapter)
        if front.engine_core.outputs_queue.empty():  # `step` would block.
            time.sleep(5e-4)
            continue
        outputs, now = front.step(), time.perf_counter()
        for output in outputs:
            chunks[index := int(output.request_id)].append(now)
            lengths[index] += len(output.outputs[0].token_ids)
            if output.outputs[0].finish_reason == "error":
                raise RuntimeError(f"request {index} failed")
    return lengths, [np.array(t) - sent for t, sent in zip(chunks, due, strict=True)]


def _waits(chunks: list[np.ndarray]) -> dict[str, Any]:
    first = [times[0] for times in chunks]
    return {
        "whole_ms": np.median([times[-1] for times in chunks]),
        "first_ms": np.median(first),
        "first_p99_ms": np.percentile(first, 99),
        "longest_gap_ms": np.median([np.diff(t).max(initial=0) for t in chunks]),
    }
