"""A whole conversation through HTTP, beside llama.cpp's server.

Run benchmarks/peers/install_server.sh first. The system prompt is 4,000 tokens of
Python's manual, and each server continues from its own answers.
"""

import subprocess
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median
from typing import Any

from tabulate import tabulate
from transformers import AutoTokenizer

from benchmarks import common, server
from benchmarks.peers.drafts import PROGRAMS, DraftRace
from vllm_plugin_zero.cli.harness import take_turns
from vllm_plugin_zero.cpu.kernels.team import thread_count

MODELS = {"small": common.SMALL, "granite": common.GRANITE}
SYSTEM_TOKENS, ANSWER_TOKENS = 4000, 96
QUESTIONS = (
    "When does the else clause of a while loop run?",
    "Show me a for loop that uses break, and explain it.",
    "What happens if a finally clause executes a return statement?",
    "Summarise what the with statement does, in your own words.",
)


def converse(running: server.Server, manual: str, turn: int) -> dict[str, float]:
    # The number at its start keeps an earlier conversation's cache from serving this one.
    system = f"{turn}. Answer from this manual.\n{manual if turn else ''}"
    messages: list[Any] = [{"role": "system", "content": system}]
    firsts, seconds, tokens = [], 0.0, 0
    for question in QUESTIONS if turn else QUESTIONS[:1]:
        messages.append({"role": "user", "content": question})
        start, times, answer = time.perf_counter(), [], ""
        for chunk in running.client.chat.completions.create(
            model=running.model,
            messages=messages,
            temperature=0,
            max_tokens=ANSWER_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
        ):
            if chunk.choices and (text := chunk.choices[0].delta.content):
                times.append(time.perf_counter())
                answer += text
            if chunk.usage:
                tokens += chunk.usage.completion_tokens - 1
        firsts.append(times[0] - start)
        seconds += time.perf_counter() - times[0]
        messages.append({"role": "assistant", "content": answer})
    return {
        "first token, s": firsts[0],
        "later first tokens, ms": 1e3 * median(firsts[1:] or firsts),
        "ms a token": 1e3 * seconds / tokens,
    }


def _run_llama_server(file: Path, command: list[str], env: Any, log: Path) -> Any:
    flags = f"--threads {thread_count()} --ctx-size 8192 --parallel 1".split()
    address = command[-4:]
    with log.open("a") as output:
        arguments = [f"{PROGRAMS}/llama-server", "--model", str(file), *flags, *address]
        return subprocess.Popen(arguments, stdout=output, stderr=output)


@contextmanager
def _start(name: str, race: DraftRace) -> Iterator[tuple[server.Server, float]]:
    """With the seconds until it was ready."""
    serve = partial(server.serve, race.folder, race.args.out)
    if name == "llama.cpp":
        starting = serve(launch=partial(_run_llama_server, race.file()))
    else:
        flags = ["--quantization", race.quantization] if race.quantization else []
        starting = serve(*flags, VLLM_ZERO_OVERHEAD="1")
    start = time.perf_counter()
    with starting as running:
        yield running, time.perf_counter() - start


def measure(model: str, width: str, args: Namespace) -> None:
    race = DraftRace(args, model, ANSWER_TOKENS, width)
    tokenizer = AutoTokenizer.from_pretrained(race.folder)
    words = " ".join(topics["compound"].split())
    manual = tokenizer.decode(tokenizer.encode(words[:30_000])[:SYSTEM_TOKENS])
    with ExitStack() as stack:
        servers = {n: stack.enter_context(_start(n, race)) for n in ("ours", "llama.cpp")}
        turns = {n: partial(converse, own, manual) for n, (own, _) in servers.items()}
        rows = []
        for name, runs in take_turns(turns, args.repeats).items():
            running, ready = servers[name]
            memory = sum(p.memory_full_info().pss for p in running.processes())
            figures = {key: median(run[key] for run in runs) for key in runs[0]}
            rows.append({"": name, **figures, "ready, s": ready, "GB": memory / 1e9})
    print(f"\n{race.name}, {width} bits\n{tabulate(rows, 'keys', floatfmt='.3g')}")


if __name__ == "__main__":
    parts, widths = [*MODELS, "16", "4"], ("16", "4")
    arguments = common.parse_arguments(__doc__, parts, ["small"], repeats=3)
    for chosen in [name for name in MODELS if name in arguments.only] or ["small"]:
        for bits in [width for width in widths if width in arguments.only] or widths:
            measure(MODELS[chosen], bits, arguments)
