"""Starts the engines for one model, runs them in turns and judges the times."""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate
from transformers import AutoConfig

from benchmarks import common
from benchmarks.peers.process import Peer
from vllm_plugin_zero.cli.engine_process import Workload
from vllm_plugin_zero.cli.harness import (
    PLAIN_BURSTS,
    Comparison,
    random_workload,
    take_turns,
)
from vllm_plugin_zero.cpu.kernels.team import thread_count

PEERS = Path("build/peers")
CACHED_TOKENS = 2560
# For each width in bits: our quantisation, and llama.cpp's types of file.
WIDTHS: dict[str, tuple[str | None, list[str]]] = {
    "16": (None, ["f16", "bf16"]),
    "8": ("zero_int8", ["Q8_0"]),
    "4": ("zero_int4", ["Q4_0", "Q4_K_M"]),
}


class Race:
    source = PEERS / "llama.cpp/source/vendor/llama.cpp"

    def __init__(self, args: Namespace, model: str, steps: int, width: str) -> None:
        self.args, self.name, self.steps = args, model.split("/")[-1], steps
        self.folder = common.download(model)
        self.config = AutoConfig.from_pretrained(self.folder)
        self.kv_bytes = CACHED_TOKENS * common.kv_bytes_per_token(self.config)
        self.width, (self.quantization, self.kinds) = width, WIDTHS[width]
        # With flash attention and without: neither is the faster on every workload.
        self.rivals = [f"llama.cpp {k}{fa}" for k in self.kinds for fa in ("", " FA")]
        self.comparison = Comparison()

    def random(self, batch: int, context: int, output_len: int) -> Workload:
        return random_workload(batch, context, output_len, self.config.vocab_size)

    @contextmanager
    def started(self, *names: str) -> Iterator[dict[str, Peer]]:
        with ExitStack() as stack:
            yield {name: stack.enter_context(closing(self.start(name))) for name in names}

    def start(self, name: str, model: str | None = None) -> Peer:
        threads, log = thread_count(), self.args.out / f"{name}.log"
        if name in self.rivals:
            _, kind, *flash = name.split()
            options = {"kind": kind, "threads": threads, "flash_attention": bool(flash)}
            python = PEERS / "llama.cpp/bin/python"
            return Peer(python, "LlamaCpp", self._gguf(), options, {}, log)
        if name == "OpenVINO":
            python, file = PEERS / "openvino/bin/python", self._gguf(self.kinds[0])
            return Peer(python, "OpenVino", file, {"threads": threads}, {}, log)
        if name == "float32":
            env = {"OMP_NUM_THREADS": str(threads)}
            return Peer(sys.executable, "Transformers", self.folder, {}, env, log)
        engine = self._engine_options(model)
        return Peer(
            sys.executable, "Vllm", model or self.folder, engine, PLAIN_BURSTS, log
        )

    def _engine_options(self, model: str | None = None) -> dict[str, Any]:
        engine: dict[str, Any] = {
            "max_model_len": 2304,
            "max_num_seqs": 32,
            "kv_cache_memory_bytes": self.kv_bytes,
            "block_size": 32,  # Only whole blocks are cached, and prompts are short.
        }
        if model is not None:
            engine = {"max_model_len": 64, "max_num_seqs": 1, "tokenizer": self.folder}
        engine["quantization"] = self.quantization
        engine["worker_extension_cls"] = "benchmarks.peers.engines.WeightCounter"
        return engine

    def _gguf(self, kind: str = "bf16") -> Path:
        """The converter makes 16 and 8 bits. llama.cpp's own race leaves the others."""
        if not (path := PEERS / f"{self.name}.{kind}.gguf").exists():
            script = self.source / "convert_hf_to_gguf.py"
            flags = ["--outtype", kind.lower(), "--outfile", str(path)]
            subprocess.run([sys.executable, script, self.folder, *flags], check=True)
        return path

    def run(self, title: str, turns: dict[str, tuple[Peer, Workload]]) -> None:
        contestants = {n: partial(peer.take_turn, w) for n, (peer, w) in turns.items()}
        self.comparison.runs[title] = take_turns(contestants, self.args.repeats)

    def judge(self, title: str, ours: str, rivals: list[str], wanted: float) -> None:
        """Against the rival with the best median, turn by turn."""
        times = {
            name: [run.ms_per_token for run in runs]
            for name, runs in self.comparison.runs[title].items()
        }
        best = min(rivals, key=lambda name: median(times[name]))
        ratio = median(a / b for a, b in zip(times[best], times[ours], strict=True))
        both = (
            f"{median(times[ours]):.3g} ms against {median(times[best]):.3g} for {best}"
        )
        common.verdict(f"{title}, {both}, speed-up", ratio, at_least=wanted)

    def publish(self, benchmark: str = "peers") -> None:
        rows = [
            (row["workload"], row["mode"], row["ms_per_token"])
            for row in self.comparison.results()
        ]
        print(tabulate(rows, ("", "", "ms per token"), floatfmt=".2f"), flush=True)
        path = self.args.out / f"{benchmark}-{self.name}-{self.width}.json"
        self.comparison.save(path, benchmark=benchmark, model=self.name, bits=self.width)
