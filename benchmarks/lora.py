"""What a rank-16 adapter on every linear layer costs SmolLM2-135M."""

import json
import time
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import common
from vllm_plugin_zero.cli.engine_process import EngineProcess
from vllm_plugin_zero.cli.harness import off_and_on, random_workload, take_turns

RANK, TOKENS = 16, 64


def save_adapter(folder: Path) -> str:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    model, weights = AutoModelForCausalLM.from_pretrained(common.SMALL), {}
    targets = set()
    for name, layer in model.model.named_modules(prefix="base_model.model.model"):
        if isinstance(layer, torch.nn.Linear):
            targets.add(name.rpartition(".")[2])
            weights[f"{name}.lora_A.weight"] = torch.randn(RANK, layer.in_features) / 100
            weights[f"{name}.lora_B.weight"] = torch.randn(layer.out_features, RANK) / 100
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": RANK, "lora_alpha": RANK, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def seconds(llm: Any, batch: int, adapter: str | None) -> float:
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    prompts = random_workload(batch, 8, TOKENS, 49152).prompts
    start = time.perf_counter()
    llm.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=TOKENS, ignore_eos=True),
        lora_request=adapter and LoRARequest("adapter", 1, adapter),
        use_tqdm=False,
    )
    return time.perf_counter() - start


def run(engine: EngineProcess, batch: int, adapter: str | None, turn: int) -> float:
    return engine.call(seconds, batch, adapter)


def main() -> None:
    args = common.parse_arguments(__doc__, ["1", "8"], repeats=9)
    adapter, kwargs = (
        save_adapter(args.out / "adapter"),
        common.engine_kwargs(common.SMALL),
    )
    with (
        closing(EngineProcess(off_and_on(kwargs)[-1])) as base,
        closing(EngineProcess(off_and_on(kwargs | {"enable_lora": True})[-1])) as lora,
    ):
        for batch in map(int, args.only):
            contestants = {
                "base": partial(run, base, batch, None),
                "without an adapter": partial(run, lora, batch, None),
                "with the adapter": partial(run, lora, batch, adapter),
            }
            times = take_turns(contestants, args.repeats)
            plain = times.pop("base")
            for name, runs in times.items():
                ratio = median(a / b for a, b in zip(runs, plain, strict=True))
                common.verdict(f"batch {batch}, {name}", ratio, at_most=1.2)


if __name__ == "__main__":
    # The engine's process finds a function by its module's real name.
    import_module("benchmarks.lora").main()
