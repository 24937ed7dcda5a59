"""What the start-up self-check and the poll for moved weights cost on the CPU."""

import os
import time
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks import common
from vllm_plugin_zero.cli.harness import PLAIN_BURSTS


def timed(owner: Any, name: str, seconds: list[float]) -> Any:
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = original(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    return patch.object(owner, name, wrapper)


def measure(model: str) -> None:
    from vllm import LLM, SamplingParams

    from vllm_plugin_zero.cpu import worker  # noqa: F401  # Must precede the runner.
    from vllm_plugin_zero.worker import start_up
    from vllm_plugin_zero.worker.weights import WeightWatch

    checks: list[float] = []
    polls: list[float] = []
    with timed(start_up, "self_check", checks):
        llm = LLM(**common.engine_kwargs(model, dtype="bfloat16"))
    params = SamplingParams(temperature=0, max_tokens=256, ignore_eos=True)
    start = time.perf_counter()
    with timed(WeightWatch, "moved", polls):
        llm.generate({"prompt_token_ids": [5]}, params, use_tqdm=False)
    burst = (time.perf_counter() - start) / len(polls)
    common.verdict(f"{model}, self-check seconds", checks[0], at_most=3)
    what = f"{model}, a poll's {1e6 * median(polls):.0f} us as a share of a burst"
    common.verdict(what, median(polls) / burst, at_most=0.01)


if __name__ == "__main__":
    args = common.parse_arguments(__doc__, ["host_bound", "small", "large"])
    os.environ.update(PLAIN_BURSTS, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    models = {"small": common.SMALL, "large": common.LARGE}
    for part in args.only:
        measure(models.get(part) or common.host_bound_model(args.out))
