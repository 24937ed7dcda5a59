"""Runs workloads under several modes, and compares each mode with the first."""

import json
import os
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from tqdm import tqdm

from vllm_plugin_zero.cli.engine_process import EngineProcess, Mode, Run, Workload

FORMAT_VERSION = 1
# Of the modes of `off_and_on`.
MEANINGS = {
    "off": "the switch off",
    "control": "the switch off again, to show the noise",
    "on": "the switch on",
}


def off_and_on(llm_kwargs: dict[str, Any], flags: Sequence[str] = ()) -> list[Mode]:
    """The switch off, off again as a control for noise, and on."""
    switches = {"off": "0", "control": "0", "on": "1"}
    return [
        Mode(name, {"VLLM_ZERO_OVERHEAD": value}, llm_kwargs, flags)
        for name, value in switches.items()
    ]


def random_workload(batch: int, input_len: int, output_len: int, vocab: int) -> Workload:
    rng = random.Random(batch)
    prompts = [[rng.randrange(vocab) for _ in range(input_len)] for _ in range(batch)]
    return Workload(f"batch {batch}", prompts, output_len)


@dataclass
class Comparison:
    """Runs by workload and mode, and facts by mode. The first mode is the baseline."""

    runs: dict[str, dict[str, list[Run]]] = field(default_factory=dict)
    facts: dict[str, dict[str, Any]] = field(default_factory=dict)

    def take_turns(
        self,
        engines: Sequence[EngineProcess],
        workloads: Sequence[Workload],
        repeats: int,
        between: Callable[[], None] | None = None,
    ) -> None:
        """Add `repeats` runs of each workload on each engine, after one to warm up."""
        self.facts |= {engine.mode.name: engine.facts for engine in engines}
        turns = list(product(workloads, range(repeats + 1), engines))
        for workload, repeat, engine in tqdm(turns, unit="run"):
            if between is not None and engine is engines[0]:
                between()
            run, by_mode = engine.run(workload), self.runs.setdefault(workload.name, {})
            if repeat:
                by_mode.setdefault(engine.mode.name, []).append(run)
        for engine in engines:
            engine.facts["resident_bytes"] = engine.resident_bytes()

    def results(self) -> list[dict[str, Any]]:
        rows = []
        for workload, by_mode in self.runs.items():
            baseline = next(iter(by_mode.values()))
            for mode, runs in by_mode.items():
                times = [run.ms_per_token for run in runs]
                pairs = list(zip(baseline, runs, strict=True))
                speedups = [base.ms_per_token / run.ms_per_token for base, run in pairs]
                same = [
                    a == b
                    for base, run in pairs
                    for a, b in zip(base.tokens, run.tokens, strict=True)
                ]
                rows.append(
                    {
                        "workload": workload,
                        "mode": mode,
                        "ms_per_token": median(times),
                        "ms_per_token_runs": times,
                        "tokens_per_second": 1e3 * len(runs[0].tokens) / median(times),
                        "speedup": median(speedups),
                        "speedup_range": [min(speedups), max(speedups)],
                        "same_tokens": sum(same) / len(same),
                        "counters": runs[-1].counters,
                    }
                )
        return rows

    def table(self) -> str:
        lines = [
            f"{'workload':<18}{'mode':<14}{'ms/token':>10}{'tokens/s':>11}"
            f"{'speed-up':>10}{'range':>16}{'same tokens':>13}"
        ]
        for row in self.results():
            spread = "{:.2f}-{:.2f}".format(*row["speedup_range"])
            lines.append(
                f"{row['workload']:<18}{row['mode']:<14}{row['ms_per_token']:>10.3f}"
                f"{row['tokens_per_second']:>11.1f}{row['speedup']:>9.2f}x{spread:>16}"
                f"{row['same_tokens']:>13.0%}"
            )
        if any("control" in by_mode for by_mode in self.runs.values()):
            lines.append(f"\ncontrol: {MEANINGS['control']}.")
        return "\n".join(lines)

    def document(self, **settings: Any) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "settings": settings,
            "versions": {n: version(n) for n in ("vllm-plugin-zero", "vllm", "torch")},
            "modes": self.facts,
            "results": self.results(),
        }

    def save(self, path: str | os.PathLike[str], **settings: Any) -> None:
        Path(path).write_text(json.dumps(self.document(**settings), indent=2) + "\n")


def compare(
    modes: Sequence[Mode],
    workloads: Sequence[Workload],
    repeats: int,
    sequential: bool = False,
    between: Callable[[], None] | None = None,
) -> Comparison:
    """Time each workload `repeats` times in each mode.

    On a CPU the engines stay up and take turns, so that drift hits all alike. A GPU
    holds one at a time. `between` is called before each turn.
    """
    comparison, waiting = Comparison(), list(modes)
    while waiting:
        with ExitStack() as stack:
            engines: list[EngineProcess] = []
            while waiting:
                tqdm.write(f"Starting {waiting[0].name}", sys.stderr)
                engine = stack.enter_context(closing(EngineProcess(waiting.pop(0))))
                engines.append(engine)
                if engine.facts["device_type"] != "cpu" or sequential:
                    break
            comparison.take_turns(engines, workloads, repeats, between)
    return comparison
