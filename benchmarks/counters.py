"""What the periodic log line and the Prometheus series cost, on the host-bound model."""

import os
import time
from contextlib import ExitStack
from typing import Any

from benchmarks import common
from benchmarks.safeguards import timed
from vllm_plugin_zero.cli.harness import PLAIN_BURSTS

_SECONDS = 21.0  # Two lines, at vLLM's default interval.


def measure(llm: Any, batch: int) -> None:
    from vllm import SamplingParams

    from vllm_plugin_zero.engine.record import StepRecord
    from vllm_plugin_zero.metrics.prometheus import ZeroMetrics
    from vllm_plugin_zero.scheduler import log_line
    from vllm_plugin_zero.scheduler.reporting import StepReporter
    from vllm_plugin_zero.worker.ledger import Ledger

    parts = {
        "count": StepReporter,
        "export": StepReporter,
        "__init__": StepRecord,
        "add": Ledger,
        "record": ZeroMetrics,
        "print_line": log_line,
    }
    params = SamplingParams(temperature=0, max_tokens=256, ignore_eos=True, stop="absent")
    prompts = [{"prompt_token_ids": [5 + row] * 32} for row in range(batch)]
    llm.generate(prompts, params, use_tqdm=False)
    spent: dict[str, list[float]] = {name: [] for name in parts}
    with ExitStack() as stack:
        for name, owner in parts.items():
            stack.enter_context(timed(owner, name, spent[name]))
        start = time.perf_counter()
        while (seconds := time.perf_counter() - start) < _SECONDS:
            llm.generate(prompts, params, use_tqdm=False)
    if idle := [name for name, times in spent.items() if not times]:
        raise RuntimeError(f"{', '.join(idle)} never ran")
    shares = {name: sum(times) / seconds for name, times in spent.items()}
    print(", ".join(f"{name} {share:.2%}" for name, share in shares.items()))
    common.verdict(
        f"batch {batch}, share of the time", sum(shares.values()), at_most=0.01
    )


if __name__ == "__main__":
    args = common.parse_arguments(__doc__, ["1", "32"])
    os.environ.update(PLAIN_BURSTS, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    model = common.served_host_bound_model(args.out)
    llm = LLM(
        **common.engine_kwargs(model, skip_tokenizer_init=False, disable_log_stats=False)
    )
    for size in args.only:
        measure(llm, int(size))
