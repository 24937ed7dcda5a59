"""`vllm bench serve` with Poisson arrivals, against the switch off and on."""

import io
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from statistics import median
from typing import Any

from tabulate import tabulate

from benchmarks import common
from benchmarks.server import Server, serve
from vllm_plugin_zero.cli.harness import take_turns
from vllm_plugin_zero.config import Switches

# Arrival rates, as shares of what the server sustains with the switch off.
LOADS = {"low": 0.15, "middle": 0.5, "saturating": 2.0}
FIGURES = ("output_throughput", "p99_ttft_ms", "p99_itl_ms", "median_e2el_ms")


def bench(
    server: Server, output_len: int, rate: float, requests: int, more: str = ""
) -> dict[str, Any]:
    from vllm.benchmarks import serve as client
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    client.add_cli_args(parser := FlexibleArgumentParser())
    flags = (
        f"--base-url {server.url} --dataset-name random --input-len 16 --temperature 0 "
        f"--output-len {output_len} --request-rate {rate} --num-prompts {requests} "
        f"--ignore-eos --disable-tqdm --percentile-metrics ttft,itl,e2el {more}"
    )
    with redirect_stdout(io.StringIO()):
        result = client.main(parser.parse_args(["--model", server.model, *flags.split()]))
    if result["completed"] != requests:
        raise RuntimeError(f"{result['failed']} requests failed; see {server.log}")
    return result


def spell(server: Server, output_len: int, rate: float, requests: int, turn: int) -> Any:
    return bench(server, output_len, rate, requests) if turn else None  # Already warm.


def compare(args: Namespace, model: str, output_len: int) -> None:
    flags = "--max-num-seqs", "32", "--no-enable-prefix-caching"
    with (
        serve(model, args.out, *flags, VLLM_ZERO_OVERHEAD="0") as off,
        serve(model, args.out, *flags, VLLM_ZERO_OVERHEAD="1") as on,
    ):
        for server in (on, off, off):  # The first two warm up.
            capacity = bench(server, output_len, float("inf"), 32)["request_throughput"]
        for load, share in LOADS.items():
            rate = share * capacity
            requests = max(round(min(rate, capacity) * args.seconds), 8)
            contestants = {
                name: partial(spell, server, output_len, rate, requests)
                for name, server in (("off", off), ("on", on))
            }
            turns = take_turns(contestants, args.repeats)
            print(f"\n{model}, {load}: {requests} requests, {rate:.1f} a second")
            judge(*map(medians, turns.values()))


def medians(runs: Sequence[dict[str, Any]]) -> dict[str, float]:
    return {figure: median(run[figure] for run in runs) for figure in FIGURES}


def judge(off: dict[str, float], on: dict[str, float]) -> None:
    print(tabulate([(f, off[f], on[f]) for f in FIGURES], ["off", "on"], floatfmt=".1f"))
    budgets = 2 * Switches.from_env().burst_ms
    throughput, first, gap, _ = FIGURES
    common.verdict("throughput ratio", on[throughput] / off[throughput], at_least=1)
    common.verdict(first, on[first], at_most=round(off[first] + budgets, 1))
    common.verdict(gap, on[gap], at_most=round(max(budgets, 1.1 * off[gap]), 1))


if __name__ == "__main__":
    parts = ["host_bound", "small"]
    arguments = common.parse_arguments(__doc__, parts, seconds=20, repeats=3)
    if "host_bound" in arguments.only:
        compare(arguments, common.served_host_bound_model(arguments.out), 128)
    if "small" in arguments.only:
        compare(arguments, common.SMALL, 32)
