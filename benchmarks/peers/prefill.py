"""Prefill against vLLM's own CPU backend.

The first argument is any Python interpreter that has that backend, and psutil. It runs in
bfloat16, as we do. Without instructions for that, it is faster with `--only float32`.
"""

import sys
import time
from argparse import Namespace
from contextlib import ExitStack, closing
from functools import partial
from operator import truediv
from statistics import median
from typing import Any

from transformers import AutoConfig

from benchmarks import common
from benchmarks.peers.process import Peer
from vllm_plugin_zero.cli.engine_process import Workload
from vllm_plugin_zero.cli.harness import random_workload, take_turns
from vllm_plugin_zero.cpu.kernels.team import thread_count

MODELS = {"small": common.SMALL, "granite": common.GRANITE, "large": common.LARGE}
LENGTHS = "512", "4096"
# Our quantisations, each with the speed-up that is wanted of it.
OURS = {"16 bits": (None, 1.0), "8 bits": ("zero_int8", 1.3)}


def take_turn(peer: Peer, workload: Workload, turn: int) -> Any:
    time.sleep(1.2)  # The backend's processes poll for a second after their last step.
    return peer.take_turn(workload, turn)


def measure(python: str, model: str, lengths: list[int], args: Namespace) -> None:
    folder = common.download(MODELS[model])
    vocab = AutoConfig.from_pretrained(folder).vocab_size
    options: dict[str, Any] = {"max_model_len": 4160, "kv_cache_memory_bytes": 2 << 30}
    # Unless told, the backend leaves a core to its frontend, which is idle here.
    env = {"VLLM_PLUGINS": "", "VLLM_CPU_OMP_THREADS_BIND": f"0-{thread_count() - 1}"}
    dtype = "float32" if "float32" in args.only else "bfloat16"
    engines = {"backend": (python, options | {"dtype": dtype}, env)}
    for name, (quantization, _) in OURS.items():
        own = options | {"quantization": quantization}
        engines[name] = sys.executable, own, {"VLLM_ZERO_OVERHEAD": "1"}
    with ExitStack() as stack:
        peers = {}
        for name, (interpreter, own, env) in engines.items():
            log = args.out / f"prefill {model} {name}.log"
            peer = Peer(interpreter, "Vllm", folder, own, env, log)
            peers[name] = stack.enter_context(closing(peer))
        for length in lengths:
            workload = random_workload(1, length, 1, vocab)
            turns = {n: partial(take_turn, peer, workload) for n, peer in peers.items()}
            runs = take_turns(turns, args.repeats)
            seconds = {name: [run.seconds for run in own] for name, own in runs.items()}
            for name, (_, wanted) in OURS.items():
                pair = seconds["backend"], seconds[name]
                both = f"{median(pair[1]):.3g} s against {median(pair[0]):.3g}"
                what = f"{model}, {length} tokens, {name}: {both}, speed-up"
                common.verdict(what, median(map(truediv, *pair)), at_least=wanted)


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    backend = sys.argv.pop(1)
    usual = [*MODELS, *LENGTHS]
    arguments = common.parse_arguments(__doc__, [*usual, "float32"], usual, repeats=3)
    sizes = [int(n) for n in LENGTHS if n in arguments.only] or [*map(int, LENGTHS)]
    for chosen in [name for name in MODELS if name in arguments.only] or MODELS:
        measure(backend, chosen, sizes, arguments)
