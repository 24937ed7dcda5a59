"""Run by test_timed.py on the timed mock, with the engine in a process of its own."""

import json
import random
import sys
import time
from pathlib import Path

import torch
from vllm import LLM, SamplingParams

from benchmarks import common, loads, modelled
from benchmarks.gpu_check.models import save_config, save_drafter
from tests.cuda.engines import UNCOMPILED
from tests.mock_gpu.charges import spend


def regenerate(front):
    """A client's button: send a request, and abort the one before."""
    rng, params = random.Random(0), SamplingParams(max_tokens=2000, detokenize=False)
    for turn in range(20):
        front.add_request(str(turn), {"type": "token", "prompt_token_ids": [5]}, params)
        front.abort_request([str(turn - 1)])
        until = time.perf_counter() + rng.uniform(0.1, 0.15)
        while time.perf_counter() < until and front.has_unfinished_requests():
            front.step()
    front.abort_request([str(turn)])


def seconds_to_launch(count):
    """Behind a device that is busy for half a second."""
    x = torch.zeros(1, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    spend(0.5)
    for _ in range(count):
        x.add_(1)
    return time.perf_counter() - start


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    config = save_config("Qwen3-0.6B", folder / "model", tiny=True)
    drafter = save_drafter("eagle3", config, folder / "drafter")
    drafter["num_speculative_tokens_per_batch_size"] = [(1, 2, 3), (3, 4, 1)]
    llm = LLM(
        str(folder / "model"),
        load_format="dummy",
        skip_tokenizer_init=True,
        max_num_seqs=4,
        max_model_len=4096,
        speculative_config=drafter,
        worker_extension_cls=modelled.CONTROLS,
        hf_overrides={"vocab_size": 1024},
        **UNCOMPILED | {"kv_cache_memory_bytes": 1 << 26},
    )
    common.rpc(llm, "start_charging", 1)
    regenerate(llm.llm_engine)
    traffic = loads.Traffic(rate=20, requests=12, prefills_synchronise=True)
    run = loads.offer(llm, traffic, slowdown=1, seed=0)
    results = {"run": run, "stats": common.rpc(llm, "zero_stats")}
    results["full_queue_seconds"] = seconds_to_launch(1100)
    (folder / "results.json").write_text(json.dumps(results))
