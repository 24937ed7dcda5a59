"""The 4-bit draft head.

The part `modelled` needs the timed mock GPU, and the others the CPU.
"""

import os
from argparse import Namespace
from contextlib import closing, nullcontext
from operator import truediv
from statistics import median
from typing import Any
from unittest.mock import patch

from benchmarks import common, loads, modelled, prompts
from benchmarks.gpu_check.models import DRAFTS, save_config, save_drafter
from vllm_plugin_zero.cli.engine_process import EngineProcess, Mode
from vllm_plugin_zero.cli.harness import (
    PLAIN_BURSTS,
    compare,
    off_and_on,
    random_workload,
)

ON = {"VLLM_ZERO_OVERHEAD": "1"}
# vLLM's `draft_lm_head_quantization`, each with its share of the head's bytes. The model
# charges these nothing else.
RIVALS = {"fp8": 8 / 16, "nvfp4": 4.5 / 16}


def _tokens_in_a_round(llm: Any) -> dict[str, float]:
    """By kind, for the prompts that took no part in the tuning."""
    from vllm import SamplingParams

    held_out = [
        (kind, [{"role": "user", "content": text}])
        for kind, texts in prompts.BY_KIND.items()
        for text in texts[prompts.TUNING_PROMPTS :]
    ]
    params = SamplingParams(temperature=0, max_tokens=128)
    outputs = llm.chat([chat for _, chat in held_out], params, use_tqdm=False)
    accepted: dict[str, list[int]] = {kind: [] for kind in prompts.BY_KIND}
    for (kind, _), output in zip(held_out, outputs, strict=True):
        accepted[kind] += output.outputs[0].spec_decode_metrics.per_step_accepted
    return {kind: 1 + sum(each) / len(each) for kind, each in accepted.items()}


def acceptance(args: Namespace) -> None:
    """135M drafts for 1.7B, first with the 4-bit head and then with the real one."""
    os.environ.update(ON, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    from vllm import LLM

    drafter = {"method": "draft_model", "model": common.download(common.SMALL)}
    llm = LLM(
        common.download(common.LARGE),
        speculative_config=drafter | {"num_speculative_tokens": args.drafts},
        per_request_spec_decode_metrics="detailed",
        disable_log_stats=False,
        max_model_len=512,
        kv_cache_memory_bytes=2 << 30,
    )
    core = llm.llm_engine.engine_core.engine_core
    runner = core.model_executor.driver_worker.worker.model_runner
    if runner.draft_head is None:
        raise SystemExit("the engine has no 4-bit head")
    del core.scheduler.planner.tuner.choices[1:]
    cheap = _tokens_in_a_round(llm)
    runner.finish_bursts()
    runner.executor.recordings.discard()
    with patch.object(runner.draft_head, "in_use", nullcontext):
        for kind, tokens in _tokens_in_a_round(llm).items():
            print(f"{kind}: {tokens:.2f} tokens in a round with vLLM's own drafts")
            common.verdict("the 4-bit head", cheap[kind] / tokens, at_least=0.95)


def mtp_round(args: Namespace) -> None:
    """Dummy weights accept no drafts, so this times rounds and not tokens."""
    config = save_config("Qwen3.5-0.8B", folder := args.out / "Qwen3.5-0.8B", tiny=False)
    kwargs = common.engine_kwargs(str(folder), load_format="dummy", max_num_seqs=1)
    kwargs["speculative_config"] = save_drafter("mtp", config, folder)
    modes = [
        Mode("stock drafts", ON | {"VLLM_ZERO_STOCK_DRAFTS": "1"}, kwargs),
        Mode("ours", ON, kwargs),
    ]
    workload = random_workload(1, 8, 16, 1000)
    runs = compare(modes, [workload], args.repeats).runs[workload.name]
    stock, ours = (
        [1e-3 * r.counters["busy_microseconds"] / r.counters["rounds"] for r in own]
        for own in (runs[mode.name] for mode in modes)
    )
    what = f"a round of {median(ours):.1f} ms, against {median(stock):.1f} ms"
    common.verdict(what, median(map(truediv, stock, ours)), at_least=1.35)


def large_vocabulary(args: Namespace) -> None:
    """A random model whose head is 93% of what it reads, drafting for itself."""
    model = common.host_bound_model(args.out / "wide", vocab=128256, hidden=512)
    drafter = {"method": "draft_model", "model": model, "num_speculative_tokens": 4}
    modes = [
        Mode("plain", PLAIN_BURSTS, common.engine_kwargs(model)),
        Mode("drafting", ON, common.engine_kwargs(model, speculative_config=drafter)),
    ]
    workload = random_workload(1, 32, 256, 1000)
    comparison = compare(modes, [workload], args.repeats)
    common.publish(comparison, args.out, "drafts-large-vocabulary")
    speedup = common.result(comparison, workload.name, "drafting")["speedup"]
    common.verdict("against plain bursts", speedup, at_least=1.5)


def _device_seconds(engine: EngineProcess, head_share: float = 1) -> float:
    """Of the second run, since the first warms up."""
    traffic = loads.Traffic(None, 4)
    _, run = (engine.call(loads.offer, traffic, 1, n, head_share) for n in range(2))
    return run["seconds"] * (1 - run["idle"])


def on_the_model(args: Namespace) -> None:
    """The device's own time for the same answers, one at a time, without its waits."""
    for name, wanted in (("Qwen3.5-0.8B", 1.25), ("Qwen3.5-4B", 1.15)):
        kwargs = modelled.engine_kwargs(name, "mtp", args.out) | {"max_num_seqs": 1}
        off, _, on = off_and_on(kwargs)
        with closing(EngineProcess(off)) as stock, closing(EngineProcess(on)) as ours:
            _ = stock.facts, ours.facts
            seconds = _device_seconds(ours)
            ratio = _device_seconds(stock) / seconds
            common.verdict(f"{name}, against stock's step", ratio, at_least=wanted)
            for rival, share in RIVALS.items():
                ratio = _device_seconds(stock, share) / seconds
                common.verdict(f"{name}, against its {rival} head", ratio, at_least=1)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mtp_round, large_vocabulary, acceptance)}
    arguments = common.parse_arguments(
        __doc__, [*parts, "modelled"], [*parts], repeats=5, drafts=DRAFTS
    )
    for part in arguments.only:
        parts.get(part, on_the_model)(arguments)
