"""Stock against plugin on the mock GPU's clock: `make bench-modelled`.

The host's code is real, and kernels take a stated time. These are not GPU figures.
"""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from benchmarks import arrivals, busy, common, live, schemas
from benchmarks.gpu_check.engines import DEEP_QUEUE
from benchmarks.gpu_check.models import save_config, save_drafter
from benchmarks.server import serve
from vllm_plugin_zero.cli.engine_process import EngineProcess, Workload
from vllm_plugin_zero.cli.harness import off_and_on, random_workload, take_turns

Figures = dict[str, Any]
MODEL, HYBRID = "Qwen3-0.6B", "Qwen3.5-0.8B"
CONTROLS = "tests.mock_gpu.scripted_model.Controls"
ROUNDS_MS, BATCHES = (0.7, 1.5, 6.0), (1, 8, 64, 256)
# Requests a second, and requests in all.
LOADS = {"light": (20, 300), "middle": (60, 600)}
# Every launch takes this long, and the model's products share the rest of a round.
LAUNCH_SECONDS, KERNELS, PRODUCTS = 1.5e-6, 345, 113
# Up to the largest batch for both, also with drafts, where vLLM would stop at 128.
GRAPHS = {
    "decode_cudagraph_capture_request_sizes": [1, 2, 4, 8, 16, 32, 64, 128, 256],
    "prefill_cudagraph_capture_token_sizes": [32, 64, 128, 256, 512],
}
# Stock vLLM's own remedies for a slow host.
TUNED = DEEP_QUEUE | {"compilation_config": GRAPHS | {"cudagraph_mode": "FULL"}}
# Clients, requests in all, and the most that the device should be idle.
CLIENTS = (16, 112, 0.1), (64, 400, 0.25), (256, 1200, 1)
_TOP = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
MIXES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.7},
    "penalty": {"temperature": 0, "repetition_penalty": 1.1},
    "logprobs": {"logprobs": 0},
    "top-p": {"temperature": 0.7, "top_p": 0.9},
    "top-k and top-p": _TOP,
    "top-k, top-p and a penalty": _TOP | {"repetition_penalty": 1.1},
    "top-k, top-p and logprobs": _TOP | {"logprobs": 1},
}


def kernel_times(round_ms: float) -> tuple[float, float]:
    return LAUNCH_SECONDS, (round_ms / 1e3 - KERNELS * LAUNCH_SECONDS) / PRODUCTS


def set_round_time(
    engines: list[EngineProcess], milliseconds: float, token_seconds: float = 0
) -> None:
    times = *kernel_times(milliseconds), token_seconds
    for engine in engines:
        engine.call(common.rpc, "set_kernel_times", *times)


def steady(engines: list[EngineProcess], workload: Workload, repeats: int) -> Figures:
    def run(engine: EngineProcess, turn: int) -> tuple[float, Counter[str]]:
        seconds = engine.run(workload).seconds  # With prefill.
        window = engine.call(common.rpc, "steady_decoding", len(workload.prompts))
        return 1e3 * seconds / workload.output_len, Counter(window)

    turns = take_turns({e.mode.name: partial(run, e) for e in engines}, repeats).values()
    times = [[ms for ms, _ in runs] for runs in turns]
    totals: list[Any] = [sum((window for _, window in runs), Counter()) for runs in turns]
    figures = {
        engine.mode.name: {
            "ms_per_token": median(runs),
            "idle": total["idle_seconds"] / total["seconds"],
            "host_ms": 1e3 * total["host_seconds"] / total["rounds"],
            "device_ms": 1e3
            * (total["seconds"] - total["idle_seconds"])
            / total["rounds"],
            "launches": total["launches"] / total["rounds"],
            "kernels": total["kernels"] / total["rounds"],
            "rounds": total["rounds"] / total["steps"],
        }
        for engine, runs, total in zip(engines, times, totals, strict=True)
    }
    return figures | {"speedup": median(a / b for a, b in zip(*times, strict=True))}


def show(label: str, figures: dict[str, Any]) -> None:
    pairs = (
        f"{name} {figures['off'][name]:.3g} -> {value:.3g}"
        for name, value in figures["on"].items()
    )
    print(f"{label}: {', '.join(pairs)}", flush=True)


@contextmanager
def started(
    kind: str, args: Namespace, tuned: bool = False, **options: Any
) -> Iterator[list[EngineProcess]]:
    """The switch off, and on. With `tuned`, also stock vLLM at its best."""
    model = HYBRID if kind == "mtp" else MODEL
    config = save_config(model, args.out / model, tiny=False)
    kwargs = {
        "model": str(args.out / model),
        "load_format": "dummy",
        "enable_prefix_caching": False,
        "max_model_len": 2048,
        "max_num_seqs": BATCHES[-1],
        "worker_extension_cls": CONTROLS,
    }
    if kind in ("eagle3", "mtp", "dflash"):
        kwargs["speculative_config"] = save_drafter(kind, config, args.out / kind)
    off, _, on = off_and_on(kwargs | options)
    best = replace(off, name="tuned", llm_kwargs=kwargs | options | TUNED)
    with ExitStack() as stack:
        engines = []
        # One after the other, to share the compile cache.
        for mode in (off, on, best) if tuned else (off, on):
            log = args.out / f"modelled-{kind}-{mode.name}.log"
            engines.append(stack.enter_context(closing(EngineProcess(mode, log))))
            print(f"{kind}, {mode.name}: {engines[-1].facts}", flush=True)
        yield engines


def request_options(kind: str, args: Namespace) -> Iterator[tuple[str, Figures]]:
    """With vLLM's own capture sizes, at batch 8 and rounds of 1.5 ms."""
    with started(kind, args, tokenizer=common.download(common.SMALL)) as engines:
        yield "recording", (recorded := engines[1].call(common.rpc, "recordings"))
        common.verdict("graphs", recorded["graphs"], at_most=138)
        common.verdict("seconds of recording", recorded["seconds"], at_most=15)
        set_round_time(engines, 1.5)
        for name, mix in MIXES.items():
            workload = random_workload(8, arrivals.PROMPT_LEN, 128, 1000)
            workload = replace(workload, sampling={"ignore_eos": True} | mix)
            show(name, figures := steady(engines, workload, 1))
            most = round(figures["off"]["kernels"], 1)
            common.verdict("kernels", round(figures["on"]["kernels"], 1), at_most=most)
            yield name, figures

        show("JSON", figures := steady(engines, _orders(8), args.repeats))
        common.verdict("idle", figures["on"]["idle"], at_most=0.15)
        yield "JSON", figures


def grammars(args: Namespace) -> Iterator[tuple[str, Figures]]:
    """With the tokenizer's own vocabulary, since xgrammar visits each id beyond it."""
    tokenizer = common.download(common.SMALL)
    own = {"vocab_size": AutoConfig.from_pretrained(tokenizer).vocab_size}
    with started("json", args, tokenizer=tokenizer, hf_overrides=own) as engines:
        set_round_time(engines, 1.5)
        for batch in (8, 64):
            figures = steady(engines, _orders(batch), args.repeats)
            show(label := f"JSON, batch {batch}", figures)
            yield label, figures


def _orders(count: int) -> Workload:
    from vllm.sampling_params import StructuredOutputsParams

    encode = AutoTokenizer.from_pretrained(common.download(common.SMALL)).encode
    answers = [encode(schemas.orders_answer(customer)) for customer in range(count)]
    structure = StructuredOutputsParams(json=schemas.ORDERS)
    sampling = {"temperature": 0, "structured_outputs": structure}
    return Workload("JSON", answers, 384, sampling)


def round_times(kind: str, args: Namespace) -> Iterator[tuple[str, Figures]]:
    with started(
        kind, args, skip_tokenizer_init=True, compilation_config=GRAPHS
    ) as engines:
        for round_ms in ROUNDS_MS:
            set_round_time(engines, round_ms)
            for batch in BATCHES if "steady" in args.only else ():
                label = f"{kind}, rounds of {round_ms} ms, batch {batch}"
                tokens = 512 if kind == "eagle3" else 256
                workload = random_workload(batch, arrivals.PROMPT_LEN, tokens, 1000)
                show(label, figures := steady(engines, workload, args.repeats))
                common.verdict("throughput", figures["speedup"], at_least=0.99)
                common.verdict("idle", figures["on"]["idle"], at_most=0.02)
                yield label, figures
            for load, (rate, count) in LOADS.items() if "arrivals" in args.only else ():
                label = f"{kind}, rounds of {round_ms} ms, {load} load"
                greedy = {"temperature": 0}
                figures = arrivals.compare(engines, rate, count, 5, greedy, True)
                show(label, figures)
                for name in ("median_ms", "p99_ms"):
                    later = figures["on"][name] - figures["off"][name]
                    common.verdict(f"first token later, {name}", later, at_most=3)
                yield label, figures


def drafter(kind: str, args: Namespace) -> Iterator[tuple[str, Figures]]:
    graphs = GRAPHS | {"decode_cudagraph_capture_request_sizes": [1, 8, 64]}
    options: dict[str, Any] = {"compilation_config": graphs, "max_num_seqs": 64}
    options["gdn_prefill_backend"] = "triton"  # The mock cannot load FlashInfer's.
    with started(kind, args, skip_tokenizer_init=True, **options) as engines:
        set_round_time(engines, 1.5)
        for batch in BATCHES[:3]:
            workload = random_workload(batch, arrivals.PROMPT_LEN, 512, 1000)
            figures = steady(engines, workload, args.repeats)
            show(label := f"{kind}, batch {batch}", figures)
            common.verdict("throughput", figures["speedup"], at_least=0.99)
            common.verdict("idle", figures["on"]["idle"], at_most=0.02)
            most = round(figures["off"]["kernels"], 1)
            common.verdict("kernels", round(figures["on"]["kernels"], 1), at_most=most)
            yield label, figures


def under_load(kind: str, args: Namespace) -> Iterator[tuple[str, Figures]]:
    options = {"compilation_config": GRAPHS, "max_model_len": 4608}
    with started(kind, args, True, skip_tokenizer_init=True, **options) as engines:

        def compare(label: str, *load: Any) -> tuple[str, Figures]:
            figures = busy.compare(engines, args.repeats, *load)
            print(f"{kind}, {label}: {json.dumps(figures)}", flush=True)
            common.verdict("against stock's best", figures["speedup"], at_least=0.99)
            return label, figures

        set_round_time(engines, 1.5)
        for clients, count, idle in CLIENTS:
            load = busy.closed_loop, clients, count, 128, True
            yield (result := compare(f"{clients} clients", *load))
            common.verdict("idle", result[1]["on"]["idle"], at_most=idle)
        yield compare("offline", busy.offline, 1000, 128)
        if kind == "plain":  # Where the device sets the pace, nothing may be lost.
            set_round_time(engines, 6)
            yield compare("rounds of 6 ms", busy.closed_loop, 16, 96, 128, True)
            set_round_time(engines, 1.5, token_seconds=1.5e-3 / 256)
            yield compare("long prompts", busy.closed_loop, 16, 112, 4000, True)


def served(args: Namespace) -> Iterator[tuple[str, Figures]]:
    """64 clients of `vllm bench serve`, which share the cores with the server."""
    save_config(MODEL, folder := args.out / MODEL, tiny=False)
    tokenizer = common.download(common.SMALL)
    flags = (
        f"--load-format dummy --no-enable-prefix-caching --max-model-len 2048 "
        f"--tokenizer {tokenizer} --max-num-seqs {BATCHES[-1]} "
        f"--worker-extension-cls {CONTROLS} --disable-uvicorn-access-log"
    )
    load = f"--tokenizer {tokenizer} --input-len 128 --random-range-ratio 0.8"
    load += " --max-concurrency 64"
    times = {"method": "set_kernel_times", "args": kernel_times(1.5)}
    with ExitStack() as stack:
        spells = {}
        for name, switch in (("off", "0"), ("on", "1")):
            start = serve(
                str(folder), args.out, *flags.split(), VLLM_ZERO_OVERHEAD=switch
            )
            server = stack.enter_context(start)
            server.fetch("/collective_rpc", json.dumps(times).encode())
            spells[name] = partial(live.bench, server, 160, float("inf"), 400, load)
        turns = {
            name: lambda turn, spell=spell: spell() for name, spell in spells.items()
        }
        runs = take_turns(turns, args.repeats)
    show("served", figures := {name: live.medians(runs[name]) for name in runs})
    yield "served", figures


PARTS: dict[str, Callable[[Namespace], Iterator[tuple[str, Figures]]]] = {
    "plain": partial(round_times, "plain"),
    "eagle3": partial(round_times, "eagle3"),
    "mtp": partial(drafter, "mtp"),
    "dflash": partial(drafter, "dflash"),
    "options": partial(request_options, "options"),
    "json": grammars,
    "busy": partial(under_load, "plain"),
    "busy-eagle3": partial(under_load, "eagle3"),
    "served": served,
}

if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, [*PARTS, "steady", "arrivals"], repeats=3)
    for name in (name for name in PARTS if name in arguments.only):
        results = json.dumps(dict(PARTS[name](arguments)), indent=2)
        (arguments.out / f"modelled-{name}.json").write_text(results + "\n")
