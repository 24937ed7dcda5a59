"""Stock vLLM against the plugin on the timed mock GPU: `make bench-modelled`.

The host's code is real, and the device is charged as costs.py says. These are not
GPU figures. Another host is modelled by scaling the device's time and the arrivals.
"""

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from tabulate import tabulate
from transformers import AutoConfig

from benchmarks import common, loads
from benchmarks.costs import H100_LIMITS, Costs, Load
from benchmarks.gpu_check.engines import DEEP_QUEUE
from benchmarks.gpu_check.models import (
    DEFAULT_SAMPLING,
    DRAFTS,
    save_adapter,
    save_config,
    save_drafter,
)
from benchmarks.loads import Traffic
from vllm_plugin_zero.cli.engine_process import EngineProcess, Mode
from vllm_plugin_zero.cli.harness import off_and_on, take_turns

Figures = dict[str, Any]
CONTROLS = "tests.mock_gpu.scripted_model.Controls"
# Each host's `loads.host_step_seconds` for stock vLLM and Qwen3-0.6B.
HOSTS = {"slow": 4e-3, "fast": 0.8e-3}
# Stock vLLM's own remedies for a slow host.
TUNED = DEEP_QUEUE | {"compilation_config": {"cudagraph_mode": "FULL"}}
WAITS = "first_ms", "first_p99_ms", "longest_gap_ms"
SMALL, QWEN = "Qwen3-0.6B", DEFAULT_SAMPLING["qwen3"]


class SetUp(NamedTuple):
    model: str
    loads: dict[str, Traffic]
    drafter: str | None = None
    lora: bool = False


SET_UPS = {
    "plain": SetUp(
        SMALL,
        {
            "plain, 20/s": Traffic(20, 120),
            "plain, 120/s": Traffic(120, 480),
            "JSON, 60/s": Traffic(60, 240, schema_share=0.1),
            "prefills synchronise, 60/s": Traffic(
                60, 180, sampling=QWEN, prefills_synchronise=True
            ),
            "offline": Traffic(None, 2000),
        },
    ),
    "lora": SetUp(SMALL, {"LoRA, 30/s": Traffic(30, 100, sampling=QWEN)}, lora=True),
    "large": SetUp(
        "Llama-3.1-8B", {"8B, 8/s": Traffic(8, 32, 2000, DEFAULT_SAMPLING["llama"])}
    ),
    "eagle3": SetUp(SMALL, {"EAGLE-3, 60/s": Traffic(60, 240)}, "eagle3"),
    "mtp": SetUp("Qwen3.5-0.8B", {"hybrid with MTP, 60/s": Traffic(60, 240)}, "mtp"),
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


def modes(set_up: SetUp, folder: Path) -> list[Mode]:
    """Stock vLLM with its defaults, stock vLLM tuned, and the plugin."""
    kwargs = engine_kwargs(set_up.model, set_up.drafter, folder)
    kwargs["enable_lora"] = set_up.lora
    off, _, on = off_and_on(kwargs, drafts=True)
    return [off, replace(off, name="tuned", llm_kwargs=kwargs | TUNED), on]


@contextmanager
def started(name: str, folder: Path) -> Iterator[list[EngineProcess]]:
    with ExitStack() as stack:
        engines = [
            stack.enter_context(
                closing(EngineProcess(mode, folder / f"modelled-{name}-{mode.name}.log"))
            )
            for mode in modes(SET_UPS[name], folder)
        ]
        for engine in engines:
            engine.facts["kv_blocks"] = engine.call(loads.kv_blocks)
        yield engines


@dataclass
class Host:
    stock: EngineProcess  # Of the plain set-up.
    step_seconds: float
    slowdown: float = 1  # What turns this machine into the host.

    def calibrate(self) -> None:
        """Before each turn, since a shared machine's speed drifts."""
        self.slowdown = self.stock.call(loads.host_step_seconds) / self.step_seconds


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


def compare(runs: dict[str, list[Figures]], ours: str) -> Figures:
    """The medians of paired ratios: to stock's defaults, and to the best of stock."""
    turns = [*zip(runs["off"], runs["tuned"], runs[ours], strict=True)]
    time = "whole_ms" if "whole_ms" in runs[ours][0] else "seconds"
    ratios = {
        "of_defaults": median(on[time] / off[time] for off, _, on in turns),
        "of_best": median(on[time] / min(off[time], t[time]) for off, t, on in turns),
    }
    if time == "seconds":
        common.verdict(f"{ours}: speed, of the best", 1 / ratios["of_best"], 0.98)
        return ratios
    for ratio, wanted in (("of_defaults", 1), ("of_best", 1.05)):
        common.verdict(f"{ours}: whole_ms, {ratio}", ratios[ratio], at_most=wanted)
    for wait in WAITS:
        share = median(on[wait] / (1.25 * off[wait] + 3) for off, _, on in turns)
        common.verdict(f"{ours}: {wait}, of 1.25 x stock's + 3", share, at_most=1)
        ratios[wait] = median(on[wait] / off[wait] for off, _, on in turns)
    return ratios


def measure(
    set_up: SetUp, engines: list[EngineProcess], stock: EngineProcess, args: Namespace
) -> Iterator[tuple[str, Figures]]:
    off, tuned, on = engines
    config = AutoConfig.from_pretrained(on.mode.llm_kwargs["model"])
    facts = {engine.mode.name: engine.facts for engine in engines}
    capacity = facts["on"]["kv_blocks"] / facts["off"]["kv_blocks"]
    common.verdict("KV capacity, of stock's", capacity, at_least=0.97)
    yield "start-up", facts
    # By the name of each contestant: its engine, and how drafts are accepted.
    ours = {"on": "model"} if set_up.drafter else {"on": "chat", "on, wrong": "none"}
    contestants = {"off": (off, "model"), "tuned": (tuned, "model")}
    contestants |= {name: (on, cycle) for name, cycle in ours.items()}

    def run(
        engine: EngineProcess, cycle: str, traffic: Traffic, host: Host, turn: int
    ) -> Figures:
        if not turn:  # Only to warm up.
            traffic = traffic._replace(requests=traffic.requests // 10)
        engine.call(common.rpc, "accept_drafts", cycle)
        figures = engine.call(loads.offer, traffic, host.slowdown, turn)
        # With default drafts, no answer gains two tokens in a mean pass.
        width = 1 + (DRAFTS if set_up.drafter else cycle == "chat")
        check_limits(figures, Costs.of(config), width)
        return figures | {"slowdown": host.slowdown}

    for speed, (label, traffic) in product(HOSTS, set_up.loads.items()):
        print(label := f"{speed} host, {label}")
        if set_up.lora:
            traffic = traffic._replace(adapter=save_adapter(config, args.out / "zeros"))
        load = traffic, (host := Host(stock, HOSTS[speed]))
        spells = {name: partial(run, *own, *load) for name, own in contestants.items()}
        runs = take_turns(spells, args.repeats, host.calibrate)
        figures = {
            name: {figure: median(run[figure] for run in own) for figure in own[0]}
            for name, own in runs.items()
        }
        rows = [{"": name} | own for name, own in figures.items()]
        print(tabulate(rows, "keys", floatfmt=".4g"))
        if (speed, traffic.rate) == ("fast", None):
            common.verdict("stock's idle share", figures["off"]["idle"], at_most=0.03)
        yield label, figures | {"ratios": {name: compare(runs, name) for name in ours}}


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, [*SET_UPS], repeats=3)
    with started("plain", arguments.out) as plain:
        for part in arguments.only:
            own = nullcontext(plain) if part == "plain" else started(part, arguments.out)
            with own as running:
                results = dict(measure(SET_UPS[part], running, plain[0], arguments))
            path = arguments.out / f"modelled-{part}.json"
            path.write_text(json.dumps(results, indent=2) + "\n")
