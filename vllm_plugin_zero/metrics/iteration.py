"""The arithmetic that turns one call's steps into a report's columns.

docs/metrics.md defines each column. None stands for a figure that was not measured.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from vllm_plugin_zero.engine.work import Row
from vllm_plugin_zero.metrics.steps import Call, Step, sequence_id

Columns = dict[str, Any]

HOST_WAIT, HOST_WAIT_IS_BOUND = "host wait(%)", "host wait is lower bound"


@dataclass(frozen=True)
class Setting:
    """What holds for all of an engine's iterations."""

    num_speculative_tokens: int = 0
    may_draft: bool = False  # Whether rounds can make drafts that vLLM knows nothing of.
    multimodal: bool = False
    kv_blocks: int | None = None
    cache_bytes: int | None = None
    profile_bytes: int | None = None
    work: Callable[[Sequence[Row]], Any] | None = None  # Gives vLLM's `PerfStats`.
    peak_flops: float | None = None
    peak_bytes: float | None = None


@dataclass
class Iteration:
    index: int
    call: Call
    columns: Columns
    requests: list[Columns]
    steps: list[Step]


def ratio(top: float | None, bottom: float | None, scale: float = 1) -> float | None:
    return None if top is None or not bottom else scale * top / bottom


def total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def summarize(
    index: int, call: Call, logged: Sequence[Step], setting: Setting
) -> Iteration:
    steps = _useful(call, logged)
    # Each step is charged the time since the output before it, so nothing is left out.
    ends = [call.started, *(step.done for step in steps)]
    timed = [(step, step.done - since) for step, since in zip(steps, ends, strict=False)]
    prefills = [step for step in steps if step.is_prefill]
    decodes = [step for step in steps if not step.is_prefill]
    inputs, outputs = zip(*call.lengths.values(), strict=True)
    generates, e2e = outputs[0] is not None, call.ended - call.started

    context = total(seconds for step, seconds in timed if step.is_prefill)
    context_device = total(step.device_seconds for step in prefills)
    cached = _cached_lens(steps)
    columns: Columns = {
        "batch size": len(inputs),
        "input len": fmean(inputs),
        **({"output len": fmean(outputs)} if generates else {}),
        "context latency(ms)": ratio(context, 1e-3),
        "context latency device(ms)": ratio(context_device, 1e-3),
        "e2e latency(ms)": 1e3 * e2e,
        "e2e throughput(tokens/s)": sum(outputs if generates else inputs) / e2e,
        "prefill steps": len(prefills),
        "cached input share": ratio(sum(cached.values()), sum(inputs)),
        **_efficiency("context", prefills, setting),
    }
    if setting.multimodal:
        encoder = total(step.encoder_seconds for step in steps)
        columns["multimodal encoder latency device(ms)"] = ratio(encoder, 1e-3)
    if generates:
        decode = total(seconds for step, seconds in timed if not step.is_prefill)
        columns |= _decoding(decodes, decode, steps, setting)
    wait = _host_wait(steps)
    replayed = decodes and all(step.replayed for step in decodes)
    columns |= {
        HOST_WAIT: wait,
        "profile memory(GB)": ratio(setting.profile_bytes, 2**30),
        "total cache memory(GB)": ratio(setting.cache_bytes, 2**30),
        "KV blocks": setting.kv_blocks,
        "peak KV blocks": max((step.kv_blocks for step in steps), default=0) or None,
        HOST_WAIT_IS_BOUND: None if wait is None else int(not replayed),
    }
    return Iteration(index, call, columns, _requests(index, call, steps, cached), steps)


def _useful(call: Call, steps: Sequence[Step]) -> list[Step]:
    """Drop what ran past a request's end, as async scheduling lets one step do."""
    generated: Counter[str] = Counter()
    useful = []
    for step in steps:
        rows = []
        for row in step.rows:
            name = sequence_id(row.request_id)
            if name not in call.lengths:
                continue
            input_len, output_len = call.lengths[name]
            tokens = min(row.tokens, (output_len or 0) - generated[name])
            if row.is_prefill:
                rows.append(row._replace(request_id=name, tokens=tokens))
            elif tokens:
                rows.append(
                    row._replace(
                        request_id=name,
                        computed=input_len + generated[name] - 1,
                        rounds=min(row.rounds, tokens),
                        tokens=tokens,
                    )
                )
            generated[name] += tokens
        if rows:
            useful.append(step._replace(rows=rows))
    return useful


def _decoding(
    decodes: Sequence[Step], host: float | None, steps: Sequence[Step], setting: Setting
) -> Columns:
    device = total(step.device_seconds for step in decodes)
    rounds = sum(step.rounds for step in decodes)
    tokens = [sum(row.tokens for row in step.rows) for step in decodes]
    passes = sum(row.rounds for step in decodes for row in step.rows)
    # The tokens of a request that took part in every round at the mean yield.
    in_series = sum(
        step.rounds * count / sum(row.rounds for row in step.rows)
        for step, count in zip(decodes, tokens, strict=True)
    )
    columns: Columns = {
        "per token latency(ms)": ratio(host, in_series, 1e3),
        "per token latency device(ms)": ratio(device, in_series, 1e3),
        "decoder throughput(tokens/s)": ratio(sum(tokens), host),
        "decode times": rounds,
        "tokens per pass": ratio(sum(tokens), passes),
        **_efficiency("decoder", decodes, setting),
    }
    rows = [row for step in steps for row in step.rows]
    acceptance = ratio(sum(r.accepted for r in rows), sum(r.drafted for r in rows))
    if setting.num_speculative_tokens:
        return columns | {
            "per step latency(ms)": ratio(host, rounds, 1e3),
            "per step latency device(ms)": ratio(device, rounds, 1e3),
            "K": setting.num_speculative_tokens,
            "acceptance rate": acceptance,
        }
    if setting.may_draft:
        columns["acceptance rate"] = acceptance
    # With speculation, a recording holds several kinds that no event separates.
    prefill = total(step.device_seconds for step in steps if step.is_prefill)
    return columns | {
        "PREFILL time device(ms)": ratio(prefill, 1e-3),
        "SCORE_DECODE time device(ms)": ratio(device, 1e-3),
    }


def _efficiency(phase: str, steps: Sequence[Step], setting: Setting) -> Columns:
    seconds = total(step.device_seconds for step in steps)
    flops = moved = None
    if seconds and setting.work is not None:
        works = [setting.work(step.rows) for step in steps]
        flops = sum(w.num_flops_per_gpu for w in works) / seconds
        moved = sum(w.num_read_bytes_per_gpu + w.num_write_bytes_per_gpu for w in works)
        moved /= seconds
    return {
        f"{phase} HFU(%)": ratio(flops, setting.peak_flops, 100),
        f"{phase} IO efficiency(%)": ratio(moved, setting.peak_bytes, 100),
    }


def _host_wait(steps: Sequence[Step]) -> float | None:
    spans = [
        (step.device_start, step.device_seconds)
        for step in steps
        if step.device_start is not None and step.device_seconds is not None
    ]
    if len(spans) < 2:
        return None
    window = sum(spans[-1]) - spans[0][0]
    return ratio(max(window - sum(seconds for _, seconds in spans), 0), window, 100)


def _cached_lens(steps: Sequence[Step]) -> Counter[str]:
    """For each request, the prompt tokens that the KV cache had before its first step."""
    rows = [row for step in steps for row in step.rows]
    return Counter({row.request_id: row.computed for row in reversed(rows)})


def _requests(
    index: int, call: Call, steps: Sequence[Step], cached: Counter[str]
) -> list[Columns]:
    launched: dict[str, float] = {}
    first: dict[str, float] = {}
    last: dict[str, float] = {}
    for step in steps:
        for row in step.rows:
            launched.setdefault(row.request_id, step.launched)
            last[row.request_id] = step.done
            if row.tokens:
                first.setdefault(row.request_id, step.done)
    requests = []
    for name, (input_len, output_len) in call.lengths.items():
        prefill = decode = None
        if name in launched:
            prefilled = first.get(name, last[name])
            prefill, decode = prefilled - launched[name], last[name] - prefilled or None
        request = {
            "iteration": index,
            "request": name,
            "input len": input_len,
            "cached input len": cached[name],
            "prefill time(ms)": ratio(prefill, 1e-3),
            "prefill rate(tokens/s)": ratio(input_len - cached[name], prefill),
        }
        if output_len is not None:
            request |= {
                "output len": output_len,
                "decode time(ms)": ratio(decode, 1e-3),
                "decode rate(tokens/s)": ratio(output_len - 1, decode),
            }
        requests.append(request)
    return requests
