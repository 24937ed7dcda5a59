"""Time to first token under Poisson arrivals, against an engine in its own process."""

import gc
import random
import time
from collections import deque
from functools import partial
from typing import Any

import numpy as np

from vllm_plugin_zero.cli.engine_process import EngineProcess
from vllm_plugin_zero.cli.harness import take_turns

PROMPT_LEN, SHORTEST, LONGEST = 32, 8, 56


def serve_arrivals(
    llm: Any,
    rate: float,
    count: int,
    seed: int,
    sampling: dict[str, Any],
    adapter: str | None,
) -> dict[str, Any]:
    """For `EngineProcess.call`. The same seed gives the same traffic.

    Every other request uses the `adapter` in that folder.
    """
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.sampling_params import RequestOutputKind

    gc.freeze()  # As `vllm serve` does.
    rng, engine = random.Random(seed), llm.llm_engine
    times = np.cumsum([rng.expovariate(rate) for _ in range(count)]) + time.perf_counter()
    coming = deque(enumerate(times))
    first_token: dict[int, float] = {}
    tokens = 0
    while coming or engine.has_unfinished_requests():
        while coming and coming[0][1] <= time.perf_counter():
            length = rng.randint(SHORTEST, LONGEST)
            params = SamplingParams(
                **{"max_tokens": length, "ignore_eos": True} | sampling,
                output_kind=RequestOutputKind.DELTA,
            )
            prompt = {"type": "token", "prompt_token_ids": [length] * PROMPT_LEN}
            index = coming.popleft()[0]
            lora = LoRARequest("adapter", 1, adapter) if adapter and index % 2 else None
            engine.add_request(str(index), prompt, params, lora_request=lora)
        if engine.engine_core.outputs_queue.empty():  # `step` would block.
            time.sleep(2e-4)
            continue
        for output in engine.step():
            index = int(output.request_id)
            first_token.setdefault(index, 1e3 * (time.perf_counter() - times[index]))
            tokens += len(output.outputs[0].token_ids)
    seconds = time.perf_counter() - times[0]
    return {"ttft_ms": list(first_token.values()), "tokens": tokens, "seconds": seconds}


def pooled(runs: list[dict[str, Any]]) -> dict[str, float]:
    median, p99 = np.percentile([ms for run in runs for ms in run["ttft_ms"]], [50, 99])
    rate = sum(run["tokens"] for run in runs) / sum(run["seconds"] for run in runs)
    return {"median_ms": median, "p99_ms": p99, "tokens_per_second": rate}


def compare(
    engines: list[EngineProcess],
    rate: float,
    count: int,
    turns: int,
    sampling: dict[str, Any],
    adapter: str | None = None,
) -> dict[str, dict[str, float]]:
    """Each engine's figures over `turns` short spells."""

    def spell(engine: EngineProcess, turn: int) -> dict[str, Any]:
        size = count // turns if turn else min(count, 10)
        return engine.call(serve_arrivals, rate, size, turn, sampling, adapter)

    runs = take_turns({e.mode.name: partial(spell, e) for e in engines}, turns)
    return {name: pooled(spells) for name, spells in runs.items()}
