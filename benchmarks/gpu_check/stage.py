"""One model's benchmark: `python -m benchmarks.gpu_check.stage STAGE RESULT.json`."""

import sys
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from benchmarks import common
from benchmarks.gpu_check.models import save_config
from benchmarks.speculation import NGRAM
from vllm_plugin_zero.cli.engine_process import EngineProcess, Mode
from vllm_plugin_zero.cli.harness import Comparison, off_and_on, random_workload

INPUT_LEN, OUTPUT_LEN, MAX_LEN, DRAFTS, REPEATS = 32, 128, 256, 3, 3
# Stock vLLM's own remedies for a slow host.
DEEP_QUEUE = {"async_scheduling_depth": 4, "stream_interval": 16}
# For an engine's CUDA context, activations and graphs.
_HEADROOM = 5 << 30


def measure(name: str, speculative: bool, folder: Path) -> Comparison:
    gpu = torch.cuda.is_available()
    batches = [1, 8, 64, 256] if gpu else [1, 8]
    config = save_config(name, folder, tiny=not gpu)
    kv_bytes = batches[-1] * MAX_LEN * common.kv_bytes_per_token(config)
    kwargs: dict[str, Any] = {
        "model": str(folder),
        "load_format": "dummy",
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "async_scheduling": True,
        "max_model_len": MAX_LEN,
        "max_num_seqs": batches[-1],
        "kv_cache_memory_bytes": kv_bytes,
    }
    if speculative:
        kwargs["speculative_config"] = NGRAM | {"num_speculative_tokens": DRAFTS}
    at_once = 4
    if gpu:
        head, layers = common.weight_counts(config)
        weights = 2 * (2 * head + layers)
        needed, (free, total) = weights + kv_bytes + _HEADROOM, torch.cuda.mem_get_info()
        at_once = max(free // needed, 1)
        kwargs["gpu_memory_utilization"] = min(needed / total, 0.9)
        # Full graphs for exactly the measured batches, which saves most of the capture.
        sizes = [batch * (DRAFTS * speculative + 1) for batch in batches]
        kwargs["compilation_config"] = {"cudagraph_capture_sizes": sizes}
    modes = off_and_on(kwargs)
    modes.insert(2, Mode("deep queue", modes[0].env, kwargs | DEEP_QUEUE))
    workloads = [
        random_workload(batch, INPUT_LEN, OUTPUT_LEN, config.vocab_size)
        for batch in batches
    ]

    comparison = Comparison()
    for first in range(0, len(modes), at_once):
        with ExitStack() as stack:
            # Start-up takes longer than the runs, so engines start side by side.
            engines = [
                stack.enter_context(closing(EngineProcess(mode)))
                for mode in modes[first : first + at_once]
            ]
            comparison.take_turns(engines, workloads, REPEATS)
            for engine in engines if gpu else ():
                before = torch.cuda.mem_get_info()[0]
                engine.close()
                freed = torch.cuda.mem_get_info()[0] - before
                comparison.facts[engine.mode.name]["device_bytes"] = freed
    return comparison


if __name__ == "__main__":
    stage, result = sys.argv[1], Path(sys.argv[2])
    model = stage.removesuffix("+ngram")
    measure(model, model != stage, result.with_name(model)).save(result, stage=stage)
