"""`vllm bench serve` with Poisson arrivals, against the switch off and on."""

import io
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from benchmarks import common
from benchmarks.server import Server, serve
from vllm_plugin_zero.config import Switches

# Arrival rates, as shares of what the server sustains with the switch off.
LOADS = {"low": 0.15, "middle": 0.5, "saturating": 2.0}
FIGURES = ("output_throughput", "p99_ttft_ms", "p99_itl_ms", "median_e2el_ms")


def bench(server: Server, output_len: int, rate: float, requests: int) -> dict[str, Any]:
    from vllm.benchmarks import serve as client
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    client.add_cli_args(parser := FlexibleArgumentParser())
    flags = (
        f"--base-url {server.url} --dataset-name random --input-len 16 --temperature 0 "
        f"--output-len {output_len} --request-rate {rate} --num-prompts {requests} "
        "--ignore-eos --disable-tqdm --percentile-metrics ttft,itl,e2el"
    )
    with redirect_stdout(io.StringIO()):
        result = client.main(parser.parse_args(["--model", server.model, *flags.split()]))
    if result["completed"] != requests:
        raise RuntimeError(f"{result['failed']} requests failed; see {server.log}")
    return result


def compare(args: Namespace, model: str, output_len: int) -> None:
    flags = "--max-num-seqs", "32", "--no-enable-prefix-caching"
    results: dict[str, list[dict[str, Any]]] = {load: [] for load in LOADS}
    capacity = 0.0
    for switch in "01":
        with serve(model, args.out, *flags, VLLM_ZERO_OVERHEAD=switch) as server:
            for _ in range(2):  # The first time warms up.
                flood = bench(server, output_len, float("inf"), 32)
            capacity = capacity or flood["request_throughput"]
            for load, share in LOADS.items():
                requests = max(round(min(share, 1) * capacity * args.seconds), 8)
                results[load].append(
                    bench(server, output_len, share * capacity, requests)
                )

    budgets = 2 * Switches.from_env().burst_ms
    for load, (off, on) in results.items():
        rate = LOADS[load] * capacity
        print(f"\n{model}, {load}: {on['completed']} requests, {rate:.1f} a second")
        for figure in FIGURES:
            print(f"  {figure:<20} off {off[figure]:>9.1f}   on {on[figure]:>9.1f}")
        throughput, first, gap, _ = FIGURES
        common.verdict("throughput ratio", on[throughput] / off[throughput], at_least=1)
        common.verdict(first, on[first], at_most=round(off[first] + budgets, 1))
        common.verdict(gap, on[gap], at_most=round(max(budgets, 1.1 * off[gap]), 1))


if __name__ == "__main__":
    arguments = common.parse_arguments(__doc__, ["host_bound", "small"], seconds=20)
    if "host_bound" in arguments.only:
        compare(arguments, common.served_host_bound_model(arguments.out), 128)
    if "small" in arguments.only:
        compare(arguments, common.SMALL, 32)
