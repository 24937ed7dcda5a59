"""Stock against plugin on the mock GPU's clock: `make bench-modelled`.

The host's code is real, and kernels take a stated time. These are not GPU figures.
"""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from benchmarks import arrivals, common, schemas
from benchmarks.gpu_check.models import save_config, save_eagle3
from vllm_plugin_zero.cli.engine_process import EngineProcess, Workload
from vllm_plugin_zero.cli.harness import off_and_on, random_workload, take_turns

Figures = dict[str, Any]
MODEL = "Qwen3-0.6B"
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


def set_round_time(engines: list[EngineProcess], milliseconds: float) -> None:
    product = (milliseconds / 1e3 - KERNELS * LAUNCH_SECONDS) / PRODUCTS
    for engine in engines:
        engine.call(common.rpc, "set_kernel_times", LAUNCH_SECONDS, product)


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
def started(kind: str, args: Namespace, **options: Any) -> Iterator[list[EngineProcess]]:
    """The switch off, and on."""
    config = save_config(MODEL, args.out / MODEL, tiny=False)
    kwargs = {
        "model": str(args.out / MODEL),
        "load_format": "dummy",
        "enable_prefix_caching": False,
        "max_model_len": 2048,
        "max_num_seqs": BATCHES[-1],
        "worker_extension_cls": "tests.mock_gpu.scripted_model.Controls",
    }
    if kind == "eagle3":
        kwargs["speculative_config"] = save_eagle3(config, args.out / "eagle3")
    off, _, on = off_and_on(kwargs | options)
    with ExitStack() as stack:
        engines = []
        for mode in (off, on):  # One after the other, to share the compile cache.
            log = args.out / f"modelled-{kind}-{mode.name}.log"
            engines.append(stack.enter_context(closing(EngineProcess(mode, log))))
            print(f"{kind}, {mode.name}: {engines[-1].facts}", flush=True)
        yield engines


def request_options(kind: str, args: Namespace) -> Iterator[tuple[str, Figures]]:
    """With vLLM's own capture sizes, at batch 8 and rounds of 1.5 ms."""
    from transformers import AutoTokenizer
    from vllm.sampling_params import StructuredOutputsParams

    with started(kind, args, tokenizer=common.SMALL) as engines:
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

        encode = AutoTokenizer.from_pretrained(common.SMALL).encode
        answers = [encode(schemas.orders_answer(customer)) for customer in range(8)]
        structure = StructuredOutputsParams(json=schemas.ORDERS)
        sampling = {"temperature": 0, "structured_outputs": structure}
        workload = Workload("JSON", answers, 384, sampling)
        show("JSON", figures := steady(engines, workload, args.repeats))
        common.verdict("idle", figures["on"]["idle"], at_most=0.05)
        yield "JSON", figures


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
                on = figures["on"]
                if on["rounds"] > 15 and on["host_ms"] > on["device_ms"]:
                    print("no burst of 16 can hide the host")
                else:
                    common.verdict("idle", on["idle"], at_most=0.02)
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


if __name__ == "__main__":
    kinds = {"plain": round_times, "eagle3": round_times, "options": request_options}
    arguments = common.parse_arguments(__doc__, [*kinds, "steady", "arrivals"], repeats=3)
    for name in (name for name in kinds if name in arguments.only):
        results = json.dumps(dict(kinds[name](name, arguments)), indent=2)
        (arguments.out / f"modelled-{name}.json").write_text(results + "\n")
