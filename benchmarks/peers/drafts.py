"""Default drafts on the CPU at batch 1, on real prompts: against plain bursts, vLLM's
`suffix` and llama.cpp. Run benchmarks/peers/install_server.sh first.

Each engine drafts from a request's own text alone, so a repeated prompt gains nothing.
"""

import subprocess
import sys
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import product
from operator import methodcaller
from pathlib import Path
from statistics import geometric_mean, median

from tabulate import tabulate
from transformers import AutoTokenizer

from benchmarks import common
from benchmarks.peers.process import Peer
from benchmarks.peers.race import PEERS, Race
from vllm_plugin_zero.cli.engine_process import Workload
from vllm_plugin_zero.cli.harness import PLAIN_BURSTS
from vllm_plugin_zero.cli.prompts import own_chats
from vllm_plugin_zero.cpu.kernels.team import thread_count

PROGRAMS = PEERS / "llama-server/env/bin"
# Each model, with its prompts of each kind and the most tokens in an answer.
MODELS = {
    "granite": (common.GRANITE, 2, 96),
    "large": (common.LARGE, 1, 64),
    "small": (common.SMALL, 1, 16),  # To try the script out.
}
FILE_TYPES = {"16": "bf16", "4": "Q4_0"}
# The speed-up over plain bursts that is wanted of each kind.
WANTED = {"edits": 2.5, "documents": 1.5, "chat": 0.98}
SUFFIX = {"method": "suffix", "suffix_decoding_max_cached_requests": 0}
# An environment, and options for the engine.
VLLM = {
    "drafts": ({"VLLM_ZERO_OVERHEAD": "1"}, {}),
    "plain": (PLAIN_BURSTS, {}),
    "off, suffix": ({"VLLM_ZERO_OVERHEAD": "0"}, {"speculative_config": SUFFIX}),
}
# By default the lookup waits for a match of 12 tokens, and then drafts 48.
LOOKUPS = {
    "llama.cpp lookup": "--spec-type ngram-simple",
    "llama.cpp short lookup": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 "
    "--spec-ngram-simple-size-m 7",
}
LLAMA_CPP = {"llama.cpp": "", **LOOKUPS}


class DraftRace(Race):
    source = PEERS / "llama-server/source"

    def start(self, name: str, model: str | None = None) -> Peer:
        log = self.args.out / f"{self.name} {self.width} {name}.log"
        if name in VLLM:
            env, own = VLLM[name]
            options = self._engine_options() | {"max_num_seqs": 1} | own
            return Peer(sys.executable, "Vllm", self.folder, options, env, log)
        flags = (
            f"--threads {thread_count()} --ctx-size 2304 --parallel 1 {LLAMA_CPP[name]}"
        )
        server = {"command": [str(PROGRAMS / "llama-server"), *flags.split()]}
        return Peer(sys.executable, "LlamaServer", self.file(), server, {}, log)

    def file(self) -> Path:
        whole, kind = self._gguf(), FILE_TYPES[self.width]
        if not (path := PEERS / f"{self.name}.{kind}.gguf").exists():
            subprocess.run([PROGRAMS / "llama-quantize", whole, path, kind], check=True)
        return path

    def measure(self, count: int) -> None:
        """On the first `count` prompts of each kind."""
        self.file()
        names = [*(VLLM if self.width == "16" else ["drafts"]), *LLAMA_CPP]
        render = AutoTokenizer.from_pretrained(self.folder).apply_chat_template
        with ExitStack() as stack:
            with ThreadPoolExecutor(thread_count()) as pool:
                started = pool.map(
                    lambda name: stack.enter_context(closing(self.start(name))), names
                )
                peers = dict(zip(names, started, strict=True))
            for kind, index in product(WANTED, range(count)):
                messages = own_chats()[kind][index].messages
                prompt = render(messages, add_generation_prompt=True, return_dict=False)
                title = f"{kind} {index + 1}"
                workload = Workload(title, [prompt], self.steps, {"temperature": 0})
                self.run(title, {name: (peer, workload) for name, peer in peers.items()})
            if not peers["drafts"].call(methodcaller("stats"))["accepted"]:
                raise RuntimeError("no draft was accepted")

    def speedup(self, kind: str, rival: str) -> float:
        """Of default drafts: the geometric mean over the kind's prompts."""
        return geometric_mean(
            median(
                theirs.ms_per_token / ours.ms_per_token
                for theirs, ours in zip(runs[rival], runs["drafts"], strict=True)
            )
            for title, runs in self.comparison.runs.items()
            if title.startswith(kind)
        )

    def report(self) -> bool:
        """Returns whether the times are sound, and drafts changed no token."""
        runs = list(self.comparison.runs.values())
        if any(row["ms_per_token"] <= 0 for row in self.comparison.results()):
            print("FAILED: noise exceeded an answer's time. Try more --tokens.")
            return False
        ratios = {
            rival: [self.speedup(kind, rival) for kind in WANTED]
            for rival in runs[0]
            if rival != "drafts"
        }
        best = [*map(min, *(ratios[name] for name in LOOKUPS))]
        ratios["the better lookup"] = best
        rows = [(name, *own, geometric_mean(own)) for name, own in ratios.items()]
        headings = "speed of drafts over", *WANTED, "geometric mean"
        print(tabulate(rows, headings, floatfmt=".2f"))
        common.verdict("over llama.cpp", geometric_mean(ratios["llama.cpp"]), at_least=2)
        common.verdict("over its better lookup", geometric_mean(best), at_least=1)
        if "plain" not in ratios:
            return True
        for (kind, wanted), ratio in zip(WANTED.items(), ratios["plain"], strict=True):
            common.verdict(f"{kind}, over plain bursts", ratio, at_least=wanted)
        differing = sum(
            ours.tokens != plain.tokens
            for own in runs
            for ours, plain in zip(own["drafts"], own["plain"], strict=True)
        )
        common.verdict("answers that differ from plain bursts'", differing, at_most=0)
        return not differing


def main(args: Namespace) -> bool:
    models = [name for name in MODELS if name in args.only] or ["granite", "large"]
    widths = [width for width in FILE_TYPES if width in args.only] or [*FILE_TYPES]
    sound = True
    for name, width in product(models, widths):
        model, count, tokens = MODELS[name]
        race = DraftRace(args, model, args.tokens or tokens, width)
        print(f"\n{race.name}, {width} bits", flush=True)
        race.measure(args.prompts or count)
        race.publish("drafts")
        sound &= race.report()
    return sound


if __name__ == "__main__":
    parts, usual = [*MODELS, *FILE_TYPES], ["granite", "large"]
    numbers = {"repeats": 1, "prompts": 0, "tokens": 0}  # 0 stands for the model's own.
    sys.exit(not main(common.parse_arguments(__doc__, parts, usual, **numbers)))
