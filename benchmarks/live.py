"""Runs `vllm bench serve` against a server."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from statistics import median
from typing import Any

from benchmarks.server import Server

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


def medians(runs: Sequence[dict[str, Any]]) -> dict[str, float]:
    return {figure: median(run[figure] for run in runs) for figure in FIGURES}
