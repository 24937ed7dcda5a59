"""Runs workloads under several modes, and compares each mode with the first."""

import json
import os
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

from tabulate import tabulate
from tqdm import tqdm

from vllm_plugin_zero.cli.engine_process import EngineProcess, Mode, Run, Workload

T = TypeVar("T")
FORMAT_VERSION = 1
# What each mode of `off_and_on` stands for.
MEANINGS = {
    "off": "the switch off",
    "control": "the switch off again, to show the noise",
    "on": "the switch on",
}
# The switch on, without default drafts. Random prompts and random models fall into
# loops that drafts predict.
PLAIN_BURSTS = {"VLLM_ZERO_OVERHEAD": "1", "VLLM_ZERO_STOCK_DRAFTS": "1"}


def off_and_on(
    llm_kwargs: dict[str, Any], flags: Sequence[str] = (), drafts: bool = False
) -> list[Mode]:
    """The switch off, off again as a control for noise, and on.

    Default drafts are off unless `drafts` is set.
    """
    off, on = {"VLLM_ZERO_OVERHEAD": "0"}, {"VLLM_ZERO_OVERHEAD": "1"}
    # With a drafter there are no default drafts, and it would lose its 4-bit head.
    if not drafts and not llm_kwargs.get("speculative_config"):
        on = PLAIN_BURSTS
    envs = {"off": off, "control": off, "on": on}
    return [Mode(name, env, llm_kwargs, flags) for name, env in envs.items()]


def random_workload(batch: int, input_len: int, output_len: int, vocab: int) -> Workload:
    rng = random.Random(batch)
    prompts = [[rng.randrange(vocab) for _ in range(input_len)] for _ in range(batch)]
    return Workload(f"batch {batch}", prompts, output_len)


def take_turns(
    contestants: Mapping[str, Callable[[int], T]],
    repeats: int,
    between: Callable[[], None] | None = None,
) -> dict[str, list[T]]:
    """Run each contestant in turn, so that a machine's drift hits all alike.

    A contestant gets the turn's number; turn 0 only warms up. `between` precedes a turn.
    """
    results: dict[str, list[T]] = {name: [] for name in contestants}
    for turn in tqdm(range(repeats + 1), unit="turn", leave=False, disable=None):
        if between is not None:
            between()
        for name, run in contestants.items():
            results[name].append(run(turn))
    return {name: runs[1:] for name, runs in results.items()}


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
        for workload in workloads:
            contestants = {e.mode.name: partial(_run, e, workload) for e in engines}
            runs = take_turns(contestants, repeats, between)
            self.runs.setdefault(workload.name, {}).update(runs)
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
                        "tokens_per_second": 1e3 * runs[0].batch_size / median(times),
                        "speedup": median(speedups),
                        "speedup_range": [min(speedups), max(speedups)],
                        "same_tokens": sum(same) / len(same),
                        "counters": runs[-1].counters,
                        "first_token_ms": median(run.first_token_ms for run in runs),
                        "tokens_per_pass": self._tokens_per_pass(mode, runs),
                    }
                )
        return rows

    def _tokens_per_pass(self, mode: str, runs: Sequence[Run]) -> float | None:
        """For one request. None where stock steps speculate, which nothing counts."""
        if passes := sum(run.counters.get("request_rounds", 0) for run in runs):
            return sum(run.counters["burst_tokens"] for run in runs) / passes
        return 1 if self.facts.get(mode, {}).get("num_speculative_tokens") == 0 else None

    def table(self) -> str:
        rows = [
            {
                "workload": row["workload"],
                "mode": row["mode"],
                "first ms": f"{row['first_token_ms']:.1f}",
                "ms/token": f"{row['ms_per_token']:.3f}",
                "tokens/s": f"{row['tokens_per_second']:.1f}",
                "tokens/pass": f"{n:.2f}" if (n := row["tokens_per_pass"]) else "-",
                "speed-up": f"{row['speedup']:.2f}x",
                "range": "{:.2f}-{:.2f}".format(*row["speedup_range"]),
                "same tokens": f"{row['same_tokens']:.0%}",
            }
            for row in self.results()
        ]
        alignment = ["left"] * 2 + ["right"] * 7
        lines = [
            tabulate(rows, "keys", "plain", colalign=alignment, disable_numparse=True)
        ]
        if any("control" in by_mode for by_mode in self.runs.values()):
            lines.append(f"\ncontrol: {MEANINGS['control']}.")
            lines.append("first ms: until each request of a batch has its first token.")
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


def _run(engine: EngineProcess, workload: Workload, turn: int) -> Run:
    return engine.run(workload)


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
