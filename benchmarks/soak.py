"""Keeps a server busy with clients that also hang up and send nonsense."""

import asyncio
import random
import sys
import time
from collections import Counter
from typing import Any

import aiohttp

from benchmarks import common
from benchmarks.server import Server, serve

OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9},
    {"logprobs": 2, "seed": 1},
    {"repetition_penalty": 1.2, "min_tokens": 4},
    {"n": 2, "stop": ["e"]},
    {"vllm_xargs": {"stop_token_sequences": "[[7, 8], [9]]"}},
]
MALFORMED: list[dict[str, Any]] = [
    {"max_tokens": -1},
    {"prompt": [1 << 20]},
    {"prompt": []},
    {"temperature": "warm"},
    {"logit_bias": {"9999": 1}},
    {"vllm_xargs": {"stop_token_sequences": "[[1,"}},
]


async def client(url: str, seed: int, until: float, outcomes: Counter[str]) -> None:
    rng = random.Random(seed)
    hangs_up = seed % 10 == 0
    async with aiohttp.ClientSession() as session:
        while time.monotonic() < until:
            malformed = rng.random() < 0.05
            body = {
                "prompt": rng.choices(range(256), k=rng.randint(1, 200)),
                "max_tokens": rng.randint(8, 200),
                "stream": hangs_up or rng.random() < 0.5,
            } | rng.choice(MALFORMED if malformed else OPTIONS)
            async with session.post(f"{url}/v1/completions", json=body) as reply:
                if malformed:
                    # vLLM checks some values only after a stream's status has gone out.
                    refused = reply.status == 400 or b'"code": 400' in await reply.read()
                    outcomes["refused" if refused else "unexpected acceptance"] += 1
                elif reply.status != 200:
                    outcomes[f"unexpected {reply.status}"] += 1
                elif hangs_up:
                    await reply.content.readline()
                    reply.close()
                    outcomes["hung up"] += 1
                else:
                    # A stream reports an error in its body.
                    failed = b'"error":' in await reply.read()
                    outcomes["unexpected error" if failed else "answered"] += 1


async def soak(server: Server, clients: int, seconds: int) -> bool:
    outcomes: Counter[str] = Counter()
    until, sizes = time.monotonic() + seconds, []
    load = asyncio.gather(
        *(client(server.url, s, until, outcomes) for s in range(clients))
    )
    for _ in range(20):
        await asyncio.sleep(seconds / 20)
        sizes.append(sum(p.memory_info().rss for p in server.processes()) / 1e6)
        print(f"{sizes[-1]:.0f} MB {dict(outcomes)}", flush=True)
    await load
    await asyncio.sleep(3)
    print(server.stats())
    settled = sizes[3:]  # The first fifth warms up.
    limits = {
        "unexpected replies": (sum(n for k, n in outcomes.items() if "unexp" in k), 0),
        "share of KV blocks still held": (server.metric("vllm:kv_cache_usage_perc"), 0),
        "memory growth in percent": (100 * (max(settled) / settled[0] - 1), 5),
    }
    for what, (value, limit) in limits.items():
        common.verdict(what, value, at_most=limit)
    return all(value <= limit for value, limit in limits.values())


if __name__ == "__main__":
    args = common.parse_arguments(__doc__, ["soak"], clients=64, seconds=1200)
    model = common.served_host_bound_model(args.out)
    flags = "--max-model-len", "512", "--disable-uvicorn-access-log"
    with serve(model, args.out, *flags, VLLM_ZERO_OVERHEAD="1") as running:
        sys.exit(not asyncio.run(soak(running, args.clients, args.seconds)))
