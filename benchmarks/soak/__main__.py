"""Soaks a server for 20 minutes, beside one with the switch off for its memory."""

import asyncio
import json
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from benchmarks import common
from benchmarks.server import serve
from benchmarks.soak.traffic import NGRAM, Soak

# Few clients get long bursts, and many get preempted.
CLIENTS, SPELL_SECONDS = (2, 64, 6, 128), 10


def soak(
    folder: Path, switch: str, flags: tuple[str, ...], seconds: int
) -> dict[str, Any]:
    torch.set_num_threads(1)
    traffic, sizes = Soak(folder), []
    # The two servers share the cores.
    env = {"VLLM_ZERO_OVERHEAD": switch, "NUMBA_NUM_THREADS": "1"}
    with traffic.serving(serve, *flags, **env) as server:
        start = time.monotonic()
        for clients in cycle(CLIENTS):
            asyncio.run(traffic.spell(server, clients, SPELL_SECONDS))
            if clients == CLIENTS[-1]:
                asyncio.run(traffic.crowd(server))
            elapsed = time.monotonic() - start
            megabytes = sum(p.memory_info().rss for p in server.processes()) / 1e6
            sizes.append((elapsed, megabytes))
            print(f"{switch}: {elapsed:.0f} s, {megabytes:.0f} MB", traffic.outcomes)
            if elapsed > seconds:
                break
        time.sleep(3)
        late = [size for elapsed, size in sizes if elapsed > seconds / 2]
        return {
            "outcomes": dict(traffic.outcomes),
            "late_growth_mb": late[-1] - late[0],
            "blocks_held": server.metric("vllm:kv_cache_usage_perc"),
            "preemptions": server.metric("vllm:num_preemptions_total"),
            "stats": server.stats(),
            "sizes": sizes,
        }


def main() -> bool:
    args = common.parse_arguments(__doc__, ["ngram", "plain"], seconds=1200)
    flags = NGRAM if args.only[0] == "ngram" else ()
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        runs = [
            pool.submit(soak, args.out / f"soak-{switch}", switch, flags, args.seconds)
            for switch in "01"
        ]
        off, on = (run.result() for run in runs)
    (args.out / "soak.json").write_text(json.dumps({"off": off, "on": on}, indent=2))
    limits = {
        "wrong answers": (on["outcomes"].get("wrong", 0), 0),
        "share of KV blocks still held": (on["blocks_held"], 0),
        "MB gained in the second half": (
            on["late_growth_mb"],
            off["late_growth_mb"] + 20,
        ),
    }
    for what, (value, limit) in limits.items():
        common.verdict(what, value, at_most=limit)
    common.verdict("right answers", on["outcomes"]["right"], at_least=5000)
    return all(value <= limit for value, limit in limits.values())


if __name__ == "__main__":
    sys.exit(not main())
