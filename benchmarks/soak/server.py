"""One server's soak, and its memory along the way."""

import asyncio
import time
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from benchmarks.server import serve
from benchmarks.soak.traffic import Soak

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
