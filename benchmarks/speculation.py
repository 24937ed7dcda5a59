"""Speculation at batch 1, against plain bursts and against stock speculation."""

from argparse import Namespace
from operator import truediv
from statistics import median
from typing import Any

from benchmarks import common, prompts
from benchmarks.gpu_check import models
from vllm_plugin_zero.cli.engine_process import Mode, Workload
from vllm_plugin_zero.cli.harness import (
    PLAIN_BURSTS,
    Comparison,
    compare,
    off_and_on,
    random_workload,
)

NGRAM = models.NGRAM | {"num_speculative_tokens": 6}


def chat(name: str, message: str, output_len: int) -> Workload:
    return Workload(name, [message], output_len, {"temperature": 0})


def against_plain_bursts(
    args: Namespace,
    name: str,
    model: str,
    speculation: dict[str, Any],
    wanted: list[tuple[Workload, float]],
) -> None:
    on = {"VLLM_ZERO_OVERHEAD": "1"}
    modes = [
        Mode("plain", PLAIN_BURSTS, common.engine_kwargs(model)),
        Mode(
            "speculating", on, common.engine_kwargs(model, speculative_config=speculation)
        ),
    ]
    comparison = compare(modes, [workload for workload, _ in wanted], args.repeats)
    common.publish(comparison, args.out, name)
    for workload, speedup in wanted:
        judge(comparison, workload.name, "speculating", speedup)


def judge(comparison: Comparison, workload: str, mode: str, wanted: float) -> None:
    row = common.result(comparison, workload, mode)
    length = row["counters"]["burst_tokens"] / row["counters"]["rounds"]
    what = f"{workload} (accepted length {length:.2f}), speed-up"
    common.verdict(what, row["speedup"], at_least=wanted)


def ngram(args: Namespace) -> None:
    wanted = [
        (chat("code edit", prompts.CODE_EDIT, 160), 1.8),
        (chat("quotation", prompts.QUOTE, 100), 1.8),
        *((chat(f"chat {i}", text, 128), 0.95) for i, text in enumerate(prompts.CHAT, 1)),
    ]
    against_plain_bursts(args, "speculation-ngram", common.SMALL, NGRAM, wanted)


def draft_model(args: Namespace) -> None:
    config = {"method": "draft_model", "model": common.SMALL, "num_speculative_tokens": 3}
    wanted = [
        (chat(f"chat {i}", text, 48), 1.3) for i, text in enumerate(prompts.CHAT, 1)
    ]
    against_plain_bursts(args, "speculation-draft-model", common.LARGE, config, wanted)


def hybrid(args: Namespace) -> None:
    """A round that verifies three drafts. Those of ngram cost next to nothing to make."""
    models.save_config("Qwen3.5-0.8B", folder := args.out / "Qwen3.5-0.8B", tiny=False)
    kwargs = common.engine_kwargs(str(folder), load_format="dummy", max_num_seqs=1)
    drafts = {"speculative_config": NGRAM | {"num_speculative_tokens": 3}}
    on, workload = {"VLLM_ZERO_OVERHEAD": "1"}, random_workload(1, 8, 32, 1000)
    modes = [Mode("plain", PLAIN_BURSTS, kwargs), Mode("drafts", on, kwargs | drafts)]
    runs = compare(modes, [workload], args.repeats).runs[workload.name]
    plain, drafted = (
        [
            1e-3 * r.counters["busy_microseconds"] / r.counters["rounds"]
            for r in runs[name]
        ]
        for name in ("plain", "drafts")
    )
    what = f"a round of {median(drafted):.1f} ms, against {median(plain):.1f} ms"
    common.verdict(what, median(map(truediv, drafted, plain)), at_most=1.5)


def host_bound(args: Namespace) -> None:
    model = common.host_bound_model(args.out)
    draft = {
        "method": "draft_model",
        "model": common.host_bound_model(args.out, layers=1),
        "num_speculative_tokens": 4,
    }
    workload = random_workload(1, 32, 256, common.HOST_BOUND_VOCAB)
    # The one-layer draft is next to never right, and the model itself always.
    for name, config in (
        ("ngram", NGRAM),
        ("draft", draft),
        ("self", draft | {"model": model}),
    ):
        modes = off_and_on(common.engine_kwargs(model, speculative_config=config))
        comparison = compare(modes, [workload], args.repeats)
        common.publish(comparison, args.out, f"speculation-host-bound-{name}")
        judge(comparison, workload.name, "on", 4)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (ngram, draft_model, hybrid, host_bound)}
    arguments = common.parse_arguments(__doc__, list(parts))
    for part in arguments.only:
        parts[part](arguments)
