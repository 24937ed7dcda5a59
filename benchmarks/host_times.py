"""Stock vLLM's host time for a step, on which the doctor's estimate rests.

Run it on the timed mock GPU, which is not charged here, so that only the host counts.
"""

import time
from contextlib import closing
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks import common, loads
from benchmarks.modelled import SET_UPS, engine_kwargs
from vllm_plugin_zero.cli.engine_process import EngineProcess
from vllm_plugin_zero.cli.harness import off_and_on

_STEPS = 40


def step_milliseconds(llm: Any, batch: int) -> tuple[float, float]:
    """Of a step that only decodes, and of one that also admits a request."""
    from vllm import SamplingParams

    front, names = llm.llm_engine, (f"{batch}-{n}" for n in range(batch + _STEPS))

    def admit(tokens: int) -> str:
        prompt = {
            "prompt_token_ids": [4000] * loads.PROMPT_LEN,
            "cache_salt": (name := next(names)),
        }
        params = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        front.add_request(name, prompt, params)
        return name

    def step() -> float:
        start = time.perf_counter()
        front.engine_core.get_output()  # The engine's work, without the frontend's.
        return 1e3 * (time.perf_counter() - start)

    running = [admit(2000) for _ in range(batch)]
    decoding = [step() for _ in range(2 * _STEPS)][_STEPS:]
    admitting = [(admit(1), step())[1] for _ in range(_STEPS)]
    front.abort_request(running)
    return median(decoding), median(admitting)


if __name__ == "__main__":
    from benchmarks import host_times  # By a name that the engine's process can import.

    args = common.parse_arguments(__doc__, [*SET_UPS])
    for name in args.only:
        off = off_and_on(engine_kwargs(*SET_UPS[name][:2], args.out))[0]
        off = replace(off, env={**off.env, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
        with closing(EngineProcess(off, args.out / f"host-times-{name}.log")) as engine:
            for batch in (1, 8, 64, 256):
                times = engine.call(host_times.step_milliseconds, batch)
                print(
                    "{}, batch {}: {:.1f} ms, or {:.1f} with a prefill".format(
                        name, batch, *times
                    )
                )
