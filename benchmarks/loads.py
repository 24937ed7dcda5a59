"""Traffic for the timed mock GPU, whose scripted model ends each answer unforeseen."""

import gc
import random
import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from benchmarks import common, schemas

PROMPT_LEN, SHORTEST, LONGEST, STOP = 128, 32, 288, 2
Request = tuple[dict[str, Any], Any]


class Traffic(NamedTuple):
    rate: float | None  # Poisson arrivals in a second, or None for one offline batch.
    requests: int
    schema_share: float = 0.0


def kv_blocks(llm: Any) -> int:
    return llm.llm_engine.vllm_config.cache_config.num_gpu_blocks


def offer(llm: Any, traffic: Traffic, host: int, seed: int) -> dict[str, float]:
    """For `EngineProcess.call`. Times are scaled to a machine `host` times as fast."""
    gc.freeze()  # As `vllm serve` does, or a collection stops all clients for 0.5 s.
    rng = random.Random(seed)
    requests = [
        _request(llm, rng, structured=rng.random() < traffic.schema_share)
        for _ in range(traffic.requests)
    ]
    common.rpc(llm, "start_charging", host)
    llm.reset_prefix_cache()
    busy, start = common.rpc(llm, "busy_seconds"), time.perf_counter()
    if traffic.rate is None:
        outputs = llm.generate(*map(list, zip(*requests, strict=True)), use_tqdm=False)
        lengths, waits = np.array([len(o.outputs[0].token_ids) for o in outputs]), {}
    else:
        gaps = [host * rng.expovariate(traffic.rate) for _ in requests]
        lengths, chunks = _stream(llm.llm_engine, requests, start + np.cumsum(gaps))
        # The first quarter meets an engine that is still filling up.
        waits = _waits([1e3 * times / host for times in chunks[len(chunks) // 4 :]])
        waits["median_tokens"] = np.median(lengths[len(chunks) // 4 :])
    seconds = time.perf_counter() - start
    figures = waits | {
        "seconds": seconds / host,
        "idle": 1 - (common.rpc(llm, "busy_seconds") - busy) / seconds,
        "tokens": lengths.sum(),
        "context": lengths @ (PROMPT_LEN + lengths / 2),
    }
    return {name: float(value) for name, value in figures.items()}


def _request(llm: Any, rng: random.Random, structured: bool) -> Request:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    length = rng.randint(SHORTEST, LONGEST)
    if structured:  # The scripted model recites the prompt.
        answer = schemas.orders_answer(rng.randrange(900))
        prompt = llm.get_tokenizer().encode(answer)[: max(length, PROMPT_LEN)]
        structure = StructuredOutputsParams(json=schemas.ORDERS)
        end = {"max_tokens": length, "structured_outputs": structure}
    else:  # It stops after as many tokens as the prompt's first id says.
        prompt = [length, *rng.choices(range(1000), k=PROMPT_LEN - 1)]
        end = {"max_tokens": 512, "stop_token_ids": [STOP], "ignore_eos": True}
    params = SamplingParams(temperature=0, **end)
    return {"type": "token", "prompt_token_ids": prompt}, params


def _stream(
    front: Any, requests: list[Request], due: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each answer's length, and the times of its chunks since its request was due."""
    from vllm.sampling_params import RequestOutputKind

    coming, lengths = deque(range(len(requests))), np.zeros(len(requests), int)
    chunks: list[list[float]] = [[] for _ in requests]
    while coming or front.has_unfinished_requests():
        while coming and due[coming[0]] <= time.perf_counter():
            prompt, params = requests[index := coming.popleft()]
            params.output_kind = RequestOutputKind.DELTA
            front.add_request(str(index), prompt, params)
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
