"""Stock vLLM against the plugin on the timed mock GPU: `make bench-modelled`.

The host's code is real, and the device is charged as costs.py says. These are not
GPU figures. A faster host is modelled by slowing the device and the arrivals down.
"""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tabulate import tabulate
from transformers import AutoConfig

from benchmarks import common, loads
from benchmarks.costs import H100_LIMITS, Costs, Load
from benchmarks.gpu_check.engines import DEEP_QUEUE
from benchmarks.gpu_check.models import DRAFTS, save_config, save_drafter
from vllm_plugin_zero.cli.engine_process import EngineProcess
from vllm_plugin_zero.cli.harness import off_and_on, take_turns

Figures = dict[str, Any]
CONTROLS = "tests.mock_gpu.scripted_model.Controls"
HOSTS = 1, 3  # How many times as fast as this machine.
# Stock vLLM's own remedies for a slow host.
TUNED = DEEP_QUEUE | {"compilation_config": {"cudagraph_mode": "FULL"}}
WAITS = "first_ms", "first_p99_ms", "longest_gap_ms"


class SetUp(NamedTuple):
    model: str
    drafter: str | None
    loads: dict[str, loads.Traffic]


SET_UPS = {
    "plain": SetUp(
        "Qwen3-0.6B",
        None,
        {
            "plain, 20/s": loads.Traffic(20, 120),
            "plain, 120/s": loads.Traffic(120, 480),
            "JSON, 60/s": loads.Traffic(60, 240, schema_share=0.1),
            "offline": loads.Traffic(None, 2000),
        },
    ),
    "eagle3": SetUp("Qwen3-0.6B", "eagle3", {"EAGLE-3, 60/s": loads.Traffic(60, 240)}),
    "mtp": SetUp(
        "Qwen3.5-0.8B", "mtp", {"hybrid with MTP, 60/s": loads.Traffic(60, 240)}
    ),
}


def engine_kwargs(model: str, drafter: str | None, folder: Path) -> dict[str, Any]:
    config = save_config(model, folder / model, tiny=False)
    kwargs: dict[str, Any] = {
        "model": str(folder / model),
        "tokenizer": common.download(common.SMALL),
        "load_format": "dummy",
        "worker_extension_cls": CONTROLS,
        "gdn_prefill_backend": "triton",  # The mock cannot load FlashInfer's.
    }
    if drafter:
        kwargs["speculative_config"] = save_drafter(drafter, config, folder / drafter)
    return kwargs


@contextmanager
def started(name: str, args: Namespace) -> Iterator[tuple[list[EngineProcess], Costs]]:
    """Stock vLLM with its defaults, stock vLLM tuned, and the plugin."""
    model, drafter, _ = SET_UPS[name]
    kwargs = engine_kwargs(model, drafter, args.out)
    off, _, on = off_and_on(kwargs)
    with ExitStack() as stack:
        engines = []
        for mode in (off, replace(off, name="tuned", llm_kwargs=kwargs | TUNED), on):
            log = args.out / f"modelled-{name}-{mode.name}.log"
            engines.append(
                engine := stack.enter_context(closing(EngineProcess(mode, log)))
            )
            engine.facts["kv_blocks"] = engine.call(loads.kv_blocks)  # One at a time.
        yield engines, Costs.of(AutoConfig.from_pretrained(kwargs["model"]))


def check_limits(run: Figures, costs: Costs, width: int) -> None:
    """No H100 gets tokens sooner than its bandwidth and its arithmetic allow."""
    weights = costs.forward_seconds(Load(0), H100_LIMITS)
    one_pass = weights + costs.head_seconds(0, H100_LIMITS)
    # A pass yields `width` tokens at most, and reads its request's whole context.
    load = Load(run["tokens"], run["context"] / width, states=run["tokens"] / width)
    least = {"seconds": costs.forward_seconds(load, H100_LIMITS)}
    if "whole_ms" in run:
        least["first_ms"] = 1e3 * one_pass
        least["whole_ms"] = 1e3 * one_pass * run["median_tokens"] / width
    for figure, limit in least.items():
        if run[figure] < limit:
            raise SystemExit(f"{figure} is {run[figure]:.3g}; an H100 needs {limit:.3g}")


def compare(runs: dict[str, list[Figures]]) -> Figures:
    """Each engine's medians, and the medians of our paired ratios."""
    figures: Figures = {
        name: {figure: median(run[figure] for run in own) for figure in own[0]}
        for name, own in runs.items()
    }
    turns = [*zip(runs["off"], runs["tuned"], runs["on"], strict=True)]
    time = "whole_ms" if "whole_ms" in figures["on"] else "seconds"
    figures["of_best"] = median(
        on[time] / min(off[time], tuned[time]) for off, tuned, on in turns
    )
    if time == "seconds":
        common.verdict("device idle", figures["on"]["idle"], at_most=0.1)
        common.verdict("against stock's best", 1 / figures["of_best"], at_least=0.98)
        return figures
    common.verdict("whole answer, of stock's best", figures["of_best"], at_most=1.05)
    for wait in WAITS:
        share = median(on[wait] / (1.25 * off[wait] + 3) for off, _, on in turns)
        common.verdict(f"{wait}, of 1.25 times stock's plus 3", share, at_most=1)
        figures[f"{wait}_of_allowed"] = share
    return figures


def measure(name: str, args: Namespace) -> Iterator[tuple[str, Figures]]:
    width = 1 + DRAFTS * bool(SET_UPS[name].drafter)
    with started(name, args) as (engines, costs):
        facts = {engine.mode.name: engine.facts for engine in engines}
        print(f"{name}: {facts}")
        capacity = facts["on"]["kv_blocks"] / facts["off"]["kv_blocks"]
        common.verdict("KV capacity, of stock's", capacity, at_least=0.97)
        yield "start-up", facts

        def run(
            engine: EngineProcess, traffic: loads.Traffic, host: int, turn: int
        ) -> Figures:
            if not turn:  # Only to warm up.
                traffic = traffic._replace(requests=traffic.requests // 10)
            figures = engine.call(loads.offer, traffic, host, turn)
            check_limits(figures, costs, width)
            return figures

        for host in HOSTS:
            for label, traffic in SET_UPS[name].loads.items():
                print(label := f"host x{host}, {label}")
                spells = {e.mode.name: partial(run, e, traffic, host) for e in engines}
                figures = compare(take_turns(spells, args.repeats))
                rows = [{"": mode} | figures[mode] for mode in spells]
                print(tabulate(rows, "keys", floatfmt=".4g"), flush=True)
                yield label, figures


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, [*SET_UPS], repeats=3)
    for part in arguments.only:
        results = json.dumps(dict(measure(part, arguments)), indent=2)
        (arguments.out / f"modelled-{part}.json").write_text(results + "\n")
