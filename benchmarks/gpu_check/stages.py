"""The measuring stages. Each returns its part of the JSON, with a summary."""

import math
from collections import defaultdict
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median
from typing import Any

from benchmarks import arrivals, busy, common
from benchmarks.costs import Costs, Load
from benchmarks.gpu_check.engines import Engines
from benchmarks.gpu_check.models import DEFAULT_SAMPLING, SHAPES, save_adapter
from benchmarks.gpu_check.summary import model_error, summarise
from vllm_plugin_zero.cli.engine_process import Workload
from vllm_plugin_zero.cli.harness import Comparison, random_workload

FIRST, LARGE = "Qwen3-0.6B", "Llama-3.1-8B"
Outcome = dict[str, Any]
_TOKEN_CHECKS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0, "top_k": 0, "top_p": 1},
    "seeded default sampling": {"seed": 1},
    "with a penalty": {"seed": 2, "repetition_penalty": 1.3},
    # So that the answer repeats itself, and rounds have something to draft.
    "from three tokens": {"seed": 3, "allowed_token_ids": [5, 6, 7]},
}


def _workload(engines: Engines, model: str, batch: int, **options: Any) -> Workload:
    config, lengths = engines.config(model), (8, 12) if engines.tiny else (32, 128)
    sampling = DEFAULT_SAMPLING[config.model_type] | {"ignore_eos": True} | options
    return replace(random_workload(batch, *lengths, config.vocab_size), sampling=sampling)


def tokens(engines: Engines) -> Outcome:
    """One request at a time, so that plain bursts run kernels of stock's shapes.

    Drafts change the shapes, so on a GPU a near-tie may go the other way. There the
    answer must only be the same each time, and `invariant` holds it to stock's.
    """
    workloads = {n: _workload(engines, FIRST, 1, **o) for n, o in _TOKEN_CHECKS.items()}
    stock = {n: engines.get(FIRST, "off").run(w).tokens[0] for n, w in workloads.items()}
    lines, sound, proposed = [], True, 0
    for mode, (name, workload) in product(("on", "on, drafts"), workloads.items()):
        expected, ours = stock[name], (engine := engines.get(FIRST, mode)).run(workload)
        pairs = enumerate(zip(expected, ours.tokens[0], strict=True))
        same = next((index for index, (a, b) in pairs if a != b), len(expected))
        bursts, right = ours.counters.get("burst_tokens", 0), same == len(expected)
        proposed += ours.counters.get("proposed", 0)
        lines.append(
            f"{mode}, {name}: the first {same} of {len(expected)} tokens equal stock's "
            f"({len(set(expected))} distinct, {bursts} from bursts)"
        )
        if engines.gpu and mode != "on":
            right = engine.run(workload).tokens == ours.tokens
            lines[-1] += ", and they repeat" if right else ", but they DO NOT repeat"
        sound &= right and bursts > 0
    lines.append(f"{proposed} drafts were verified")
    return {"summary": lines} | ({} if sound and proposed else {"status": "failed"})


def invariant(engines: Engines) -> Outcome:
    """With batch invariance any difference is a fault, so whole batches must agree."""
    if not engines.gpu:
        return {"summary": ["VLLM_BATCH_INVARIANT needs a GPU"]}
    off, on = (engines.get(FIRST, f"{mode}, invariant") for mode in ("off", "on"))
    lines, sound, batch = [], True, engines.batches[1]
    for name, options in _TOKEN_CHECKS.items():
        workload = _workload(engines, FIRST, batch, **options)
        expected, ours = off.run(workload).tokens, on.run(workload)
        same = sum(a == b for a, b in zip(expected, ours.tokens, strict=True))
        bursts = ours.counters.get("burst_tokens", 0)
        sound &= same == batch and bursts > 0
        lines.append(
            f"{name}: {same} of {batch} answers equal stock's, {bursts} burst tokens, "
            f"{ours.counters.get('accepted', 0)} drafts accepted"
        )
    return {"summary": lines} | ({} if sound else {"status": "failed"})


def decode(model: str, engines: Engines) -> Outcome:
    # Random drafts are all rejected. With a seed, the plugin still verifies them.
    options = {"seed": 0} if "+" in model else {}
    workloads = [_workload(engines, model, batch, **options) for batch in engines.batches]
    comparison, modes, at_once = (
        Comparison(),
        ["off", "on", "deep queue"],
        engines.at_once(model),
    )
    for first in range(0, len(modes), at_once):
        group = [engines.get(model, mode) for mode in modes[first : first + at_once]]
        if not first:  # The control for noise is the stock engine again.
            group.append(control := copy(group[0]))
            control.mode = replace(control.mode, name="control")
        comparison.take_turns(group, workloads, repeats=1 if engines.tiny else 3)
    document = comparison.document(stage=model)
    modelled = {}
    for work in workloads if "+" not in model else ():
        context = sum(len(prompt) + work.output_len / 2 for prompt in work.prompts)
        load = Load(len(work.prompts), context, context, 2 * len(work.prompts))
        modelled[work.name] = 1e3 * Costs.of(engines.config(model)).pass_seconds(load)
    return document | {"summary": list(summarise(model, document, modelled))}


def widths(engines: Engines) -> Outcome:
    """What a round costs with each number of default drafts."""
    engine, config = engines.get(LARGE, "on, every width"), engines.config(LARGE)
    batches, prompt, answer = ([1, 4], 8, 48) if engines.tiny else ([1, 8, 32], 1024, 256)
    engine.call(common.rpc, "watch_rounds")
    for batch in batches:
        engine.run(random_workload(batch, prompt, answer, config.vocab_size))
    times = defaultdict(list)
    for batch, drafts, seconds in engine.call(common.rpc, "round_seconds"):
        if batch in batches:
            times[batch, drafts].append(1e3 * seconds)
    rows, lines = [], []
    for batch, drafts in sorted(times):
        ms, context = median(times[batch, drafts]), batch * (prompt + answer / 2)
        load = Load(batch * (drafts + 1), context, context * (drafts + 1))
        modelled = 1e3 * Costs.of(config).pass_seconds(load)
        rows.append({"batch": batch, "drafts": drafts, "ms": ms, "modelled_ms": modelled})
        plain = median(times.get((batch, 0), [math.nan]))
        lines.append(
            f"batch {batch}, {drafts} drafts: {ms:.3f} ms, {ms / plain:.2f}x that "
            f"without; {model_error(modelled, ms)}"
        )
    sound = any(row["drafts"] for row in rows)
    return {"widths": rows, "summary": lines} | ({} if sound else {"status": "failed"})


def first_token(engines: Engines) -> Outcome:
    config, figures = engines.config(FIRST), {}
    sampling = DEFAULT_SAMPLING[config.model_type]
    loads = {2: 4} if engines.tiny else {40: 200, 150: 600}
    for lora in ("", "+lora"):
        pair = [engines.get(FIRST + lora, mode) for mode in ("off", "on")]
        adapter = save_adapter(config, engines.folder / "adapter") if lora else None
        for rate, count in loads.items():
            name = f"{rate} requests/s{' with LoRA' * bool(lora)}"
            figures[name] = arrivals.compare(pair, rate, count, 2, sampling, adapter)
    lines = [
        f"{load}, {mode}: median {ttft['median_ms']:.1f} ms, p99 {ttft['p99_ms']:.1f} ms"
        for load, modes in figures.items()
        for mode, ttft in modes.items()
    ]
    return {"first_token": figures, "summary": lines}


def clients(engines: Engines) -> Outcome:
    """A closed loop, in which a request arrives whenever one ends."""
    group = [engines.get(FIRST, mode) for mode in ("off", "deep queue", "on")]
    size, count = (2, 6) if engines.tiny else (64, 320)
    figures = busy.compare(group, 1, size, count)
    line = "{}: {tokens_per_second:.0f} tokens/s, first token {first_token_ms:.1f} ms"
    lines = [line.format(e.mode.name, **figures[e.mode.name]) for e in group]
    best = f"{size} clients: {figures['speedup']:.2f}x stock's best"
    return {"clients": figures, "summary": [*lines, best]}


def profile(engines: Engines) -> Outcome:
    """Kernels that ran in every round of a request, at batch 1."""
    engine = engines.get(FIRST, "on")
    engine.call(common.rpc, "start_kernel_profile")
    rounds = engine.run(_workload(engines, FIRST, 1)).counters["rounds"]
    kernels = [
        {"name": name, "launches": count / rounds, "microseconds": total / rounds}
        for name, count, total in engine.call(common.rpc, "stop_kernel_profile")
        if count >= rounds
    ]
    lines = [
        "{microseconds:8.1f} us in {launches:5.1f} x {name:.80}".format(**kernel)
        for kernel in kernels[:12]
    ]
    return {"kernels": kernels, "summary": lines or ["the profiler saw no GPU kernel"]}


STAGES: dict[str, Callable[[Engines], Outcome]] = {
    "tokens": tokens,
    "invariant": invariant,
    "widths": widths,
    "first-token": first_token,
    "clients": clients,
    "profile": profile,
    **{
        shape + drafter: partial(decode, shape + drafter)
        for shape in SHAPES
        for drafter in ("", "+eagle3", "+ngram")
    },
    **{
        model: partial(decode, model) for model in ("Qwen3.5-0.8B+mtp", f"{FIRST}+dflash")
    },
}
