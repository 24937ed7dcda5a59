"""What a server's clients wait for on the CPU: another's request, or a first use."""

import random
import tempfile
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from statistics import median
from typing import Any

from benchmarks import common
from benchmarks.server import Server, serve
from benchmarks.soak.traffic import NGRAM

PROMPT_TOKENS, BURST_MS = 2000, 40
FLAGS = ("--no-enable-prefix-caching",)
JSON_SCHEMA = {"type": "object", "properties": {"age": {"type": "integer"}}}
# Each may be the first to need some kernel or some recorded round.
FIRST_USES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {},
    "top-p": {"top_p": 0.9},
    "top-k": {"top_k": 20},
    "min-p": {"min_p": 0.1},
    "penalties": {"presence_penalty": 0.5, "repetition_penalty": 1.2},
    "logprobs": {"logprobs": 5},
    "echo and logprobs": {"echo": True, "logprobs": 1},
    "logit bias": {"logit_bias": {"5": 2.0}},
    "bad words": {"bad_words": ["the"]},
    "allowed tokens": {"allowed_token_ids": [5, 6]},
    "min_tokens": {"min_tokens": 3},
    "one-token prompt": {"prompt": [5]},
    "3 samples, penalties": {"n": 3, "frequency_penalty": 0.5},
    "7 samples, top-p": {"n": 7, "top_p": 0.9},
    "40 samples": {"n": 40, "prompt": [5]},
    "JSON schema": {"structured_outputs": {"json": JSON_SCHEMA}},
}


def seconds_for(server: Server, **body: Any) -> float:
    start = time.perf_counter()
    server.client.completions.create(model=server.model, prompt="", extra_body=body)
    return time.perf_counter() - start


@contextmanager
def another_stream(server: Server) -> Iterator[list[float]]:
    """Keeps a stream open, and lists the times at which its tokens arrive."""
    arrivals: list[float] = []
    flowing, leave = threading.Event(), threading.Event()
    stream = server.client.completions.create(
        model=server.model,
        prompt="Once upon a time",
        max_tokens=4000,
        stream=True,
        extra_body={"ignore_eos": True},
    )

    def read() -> None:
        with stream:
            for _ in stream:
                last = leave.is_set()
                arrivals.append(time.perf_counter())
                if len(arrivals) == 8:
                    flowing.set()
                if last:
                    return

    (reader := threading.Thread(target=read)).start()
    try:
        if not flowing.wait(60):
            raise RuntimeError(f"the stream did not start; see {server.log}")
        yield arrivals
        if not reader.is_alive():
            raise RuntimeError(f"the stream ended early; see {server.log}")
    finally:
        leave.set()
        reader.join()


def long_prompt(server: Server, repeats: int) -> None:
    """Without a stream to protect, a prompt takes the largest steps: the baseline."""
    prompt = random.Random(0).choices(range(100, 40000), k=PROMPT_TOKENS)
    alone, beside, pauses = [], [], []
    for _ in range(repeats):  # In turns, since the machine drifts.
        alone.append(seconds_for(server, prompt=prompt, max_tokens=1))
        with another_stream(server) as arrivals:
            beside.append(seconds_for(server, prompt=prompt, max_tokens=1))
        pauses.append(1e3 * max(b - a for a, b in pairwise(arrivals)))
        print(
            f"  prompt alone {alone[-1]:.2f} s, beside a stream {beside[-1]:.2f} s, "
            f"longest pause {pauses[-1]:.0f} ms"
        )
    common.verdict("longest pause of the stream, ms", max(pauses), at_most=250)
    slowdown = median(b / a for a, b in zip(alone, beside, strict=True))
    common.verdict("time of the prompt, against alone", slowdown, at_most=1.15)


def long_grammar(args: Namespace) -> None:
    """With drafts, for which the plugin reads the text that a grammar forces."""
    structure = {"grammar": 'root ::= ("ab "){70000}'}
    body = {"prompt": "Say", "max_tokens": 64, "temperature": 0}
    pauses = {}
    for switch in "01":
        with (
            serve(common.SMALL, args.out, *NGRAM, VLLM_ZERO_OVERHEAD=switch) as server,
            another_stream(server) as arrivals,
        ):
            seconds_for(server, **body, structured_outputs={"regex": "[a-z ]+"})
            del arrivals[:-1]  # The first grammar of all loads the tokenizer.
            seconds_for(server, **body, structured_outputs=structure)
        pauses[switch] = round(1e3 * max(b - a for a, b in pairwise(arrivals)))
    what = f"longest pause, against {pauses['0']} ms with the switch off"
    common.verdict(what, pauses["1"], at_most=pauses["0"] + BURST_MS)


def first_uses(server: Server) -> None:
    """A wait is what a request's first time takes more than its second."""
    waits = {}
    for name, options in FIRST_USES.items():
        body = {
            "prompt": "The quick brown fox jumps over the",
            "max_tokens": 4,
            "seed": 0,
        }
        body |= {"ignore_eos": True} | options
        first, second = (seconds_for(server, **body) for _ in range(2))
        print(f"  {name:<22} first {first:5.2f} s   second {second:5.2f} s")
        waits[name] = first - second
    worst = max(waits, key=waits.__getitem__)
    common.verdict(f"longest wait, s ({worst})", waits[worst], at_most=0.5)


@contextmanager
def started(args: Namespace, caches: str, **env: str) -> Iterator[Server]:
    """With default drafts, which add to the start-up. No decode speed is timed."""
    start = time.perf_counter()
    with serve(common.SMALL, args.out, *FLAGS, VLLM_ZERO_OVERHEAD="1", **env) as server:
        print(f"start-up with {caches}: {time.perf_counter() - start:.1f} s")
        yield server


if __name__ == "__main__":
    parts = ["first_use", "long_prompt", "long_grammar"]
    arguments = common.parse_arguments(__doc__, parts, repeats=3)
    if "long_grammar" in arguments.only:
        long_grammar(arguments)
    if "first_use" in arguments.only:
        with (
            tempfile.TemporaryDirectory() as empty,
            started(arguments, "no kernel cache", NUMBA_CACHE_DIR=empty) as running,
        ):
            first_uses(running)
    if "long_prompt" in arguments.only:
        with started(arguments, "the usual kernel cache") as running:
            long_prompt(running, arguments.repeats)
