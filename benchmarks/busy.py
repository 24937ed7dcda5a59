"""A load in which requests come and go all the time."""

import gc
import random
import time
from functools import partial
from operator import truediv
from statistics import median
from typing import Any

from vllm_plugin_zero.cli.engine_process import EngineProcess
from vllm_plugin_zero.cli.harness import take_turns

SHORTEST, LONGEST = 32, 288


def _request(rng: random.Random, prompt_len: int) -> tuple[Any, Any]:
    from vllm import SamplingParams

    length = rng.randint(SHORTEST, LONGEST)
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=length)
    return {"type": "token", "prompt_token_ids": [length] * prompt_len}, params


def closed_loop(
    llm: Any, seed: int, clients: int, count: int, prompt_len: int
) -> dict[str, float]:
    """Each client sends its next request when its last has ended, `count` in all.

    The figures leave out the start, while all clients are in step, and the end.
    """
    from vllm.sampling_params import RequestOutputKind

    gc.freeze()  # As `vllm serve` does, or a collection stops all clients for 0.5 s.
    rng, front = random.Random(seed), llm.llm_engine
    sent: dict[str, float] = {}
    waits: dict[str, float] = {}
    marks: list[tuple[float, ...]] = []
    tokens = 0

    def send() -> None:
        prompt, params = _request(rng, prompt_len)
        params.output_kind = RequestOutputKind.DELTA
        sent[name := str(time.time_ns())] = time.perf_counter()
        front.add_request(name, prompt, params)

    for _ in range(clients):
        send()
    while front.has_unfinished_requests():
        for output in front.step():
            tokens += len(output.outputs[0].token_ids)
            if (name := output.request_id) not in waits:
                waits[name] = time.perf_counter() - sent[name]
            if output.finished and len(sent) < count:
                send()
                if len(sent) in (2 * clients, count):
                    marks.append((tokens, time.perf_counter()))
    (before, start), (after, end) = marks
    return {
        "tokens_per_second": (after - before) / (end - start),
        "first_token_ms": 1e3 * median([*waits.values()][2 * clients :]),
    }


def compare(
    engines: list[EngineProcess], repeats: int, clients: int, count: int
) -> dict[str, Any]:
    """Each engine's medians, and the speed-up of "on" over the best of the others."""

    def run(engine: EngineProcess, turn: int) -> dict[str, float]:
        if turn:
            return engine.call(closed_loop, turn, clients, count, 128)
        return engine.call(closed_loop, 0, 8, 20, 32)

    turns = take_turns({e.mode.name: partial(run, e) for e in engines}, repeats)
    rates = {name: [r["tokens_per_second"] for r in runs] for name, runs in turns.items()}
    ours = rates.pop("on")
    return {
        name: {figure: median(run[figure] for run in runs) for figure in runs[0]}
        for name, runs in turns.items()
    } | {"speedup": min(median(map(truediv, ours, rate)) for rate in rates.values())}
