"""`vllm-zero bench`: does the switch help this model?"""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from typing import Any

from vllm_plugin_zero.cli.engine_flags import engine_args, refusal_of
from vllm_plugin_zero.cli.engine_process import Workload
from vllm_plugin_zero.cli.harness import Comparison, compare, off_and_on, random_workload
from vllm_plugin_zero.cli.prompts import Chat, own_chats, read_chats
from vllm_plugin_zero.cli.workloads import Encoder, NoTokenizer, text_workloads

_RANDOM_LEN = 32  # Of the prompts for a model without a tokenizer.


@dataclass
class _Plan:
    llm_kwargs: dict[str, Any]
    workloads: list[Workload] = field(default_factory=list)
    random_len: int | None = None  # Of each prompt, if the prompts are random.
    drafts: bool = True
    notes: list[str] = field(default_factory=list)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="compare decoding with the switch off and on",
        description="Answers real prompts greedily with vLLM's defaults, with the switch "
        "off, off again and on. "
        "Any other flag, such as --dtype or --speculative-config, goes to vLLM. "
        "Exits with 1 if the switch changed tokens that the control did not.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a model folder or hub name")
    parser.add_argument("--batch-sizes", type=_at_least(1), nargs="+", default=[1, 8])
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument(
        "--prompts", type=Path, help="a file with a JSON line of messages for each chat"
    )
    prompts.add_argument(
        "--input-len",
        type=_at_least(1),
        help="use random prompts of this many tokens, and no default drafts",
    )
    parser.add_argument("--output-len", type=_at_least(2), default=128)
    parser.add_argument("--repeats", type=_at_least(1), default=3)
    parser.add_argument("--json", type=Path, default=Path("vllm-zero-bench.json"))
    parser.add_argument("--chart", type=Path, help="also draw a .png, .svg or .pdf")
    parser.add_argument(
        "--sequential", action="store_true", help="on a CPU too, run one engine at a time"
    )
    parser.set_defaults(run=run, own_flags=list(parser._option_string_actions))


def run(args: argparse.Namespace, engine_flags: list[str]) -> int:
    _check_outputs(args.json, args.chart)
    chats = {"": read_chats(args.prompts)} if args.prompts else own_chats()
    # vLLM's import and configuration change the environment, which the engines would
    # inherit, and hold memory that they need.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        plan = pool.submit(_plan, args, engine_flags, chats).result()
    modes = off_and_on(plan.llm_kwargs, engine_flags, plan.drafts)
    comparison = compare(modes, plan.workloads, args.repeats, args.sequential)

    print(comparison.table(), *plan.notes, sep="\n")
    lengths = [len(prompt) for workload in plan.workloads for prompt in workload.prompts]
    comparison.save(
        args.json,
        model=args.model,
        prompts="random" if plan.random_len else str(args.prompts or "built-in"),
        input_len=plan.random_len or round(fmean(lengths)),
        output_len=args.output_len,
        engine_flags=engine_flags,
        notes=plan.notes,
    )
    print(f"Saved {args.json}")
    if args.chart:
        from vllm_plugin_zero.cli.chart import draw  # matplotlib is optional.

        draw(comparison, args.model).savefig(args.chart)
        print(f"Saved {args.chart}")
    return _judge(comparison)


def _plan(
    args: argparse.Namespace, flags: list[str], chats: dict[str, list[Chat]]
) -> _Plan:
    """Check `flags` and the prompts, before any engine starts."""
    config, sizes = _configure(args, flags), sorted(set(args.batch_sizes))
    model, speculation = config.model_config, config.speculative_config
    plan = _Plan({"model": args.model}, random_len=args.input_len)

    def check_length(source: str, length: int) -> None:
        if (total := length + args.output_len) > model.max_model_len:
            raise ValueError(
                f"{source} and --output-len add up to {total} tokens, but "
                f"--max-model-len is {model.max_model_len}"
            )

    try:
        encode = Encoder(config)
    except NoTokenizer as cause:
        if args.prompts:
            raise ValueError(f"--prompts needs a tokenizer: {cause}") from None
        plan.llm_kwargs["skip_tokenizer_init"] = True
        plan.random_len = args.input_len or _RANDOM_LEN
        plan.notes.append(f"The model has no tokenizer ({cause}).")
    if plan.random_len:
        check_length("--input-len", plan.random_len)
        shape = plan.random_len, args.output_len, model.get_vocab_size()
        plan.workloads = [random_workload(size, *shape) for size in sizes]
        plan.drafts = speculation is not None
        plan.notes.append(
            "The prompts are random, and their answers fall into loops that drafts "
            "predict. So "
            + ("speculation is flattered." if plan.drafts else "default drafts are off.")
        )
        return plan

    kinds = {kind: [encode(chat) for chat in own] for kind, own in chats.items()}
    for kind, prompts in kinds.items():
        for chat, prompt in zip(chats[kind], prompts, strict=True):
            check_length(chat.source, len(prompt))
    plan.workloads = text_workloads(kinds, sizes, args.output_len)
    if not encode.has_template:
        plan.notes.append("The model has no chat template, so it continued plain text.")
    if speculation and speculation.method == "suffix":
        plan.notes.append(
            "suffix drafts from the answers of earlier runs, which flatters it, unless "
            "suffix_decoding_max_cached_requests is 0."
        )
    return plan


def _configure(args: argparse.Namespace, flags: list[str]) -> Any:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm.usage.usage_lib import UsageContext

    # First, because the value of a misspelt flag may have been taken for the model.
    given = engine_args(flags, {"model": args.model}, args.own_flags)
    try:
        return given.create_engine_config(UsageContext.LLM_CLASS)
    except Exception as error:  # vLLM raises many kinds, and not all can be pickled.
        cause = refusal_of(args.model, error) or error
        raise ValueError(f"cannot run {args.model}: {cause}") from None


def _judge(comparison: Comparison) -> int:
    rows = {(row["workload"], row["mode"]): row for row in comparison.results()}
    status = 0
    for workload in comparison.runs:
        on, control = rows[workload, "on"], rows[workload, "control"]
        if not on["counters"].get("bursts"):
            reasons = [name for name in on["counters"] if name.startswith("fallback")]
            print(
                f"{workload}: no burst ran ({', '.join(reasons) or 'plugin inactive'})."
            )
        runs = (run for own in comparison.runs[workload].values() for run in own)
        if any(run.seconds < 2 * run.prefill_seconds for run in runs):
            print(
                f"{workload}: prefill took longer than decoding, so its noise weighs on "
                "ms/token. Longer answers, or more --repeats, give a firmer figure."
            )
        if on["same_tokens"] < 1:
            stock_varies = control["same_tokens"] < 1
            status = max(status, int(not stock_varies))
            print(
                f"{workload}: the tokens differ"
                + (", as they do between stock runs." if stock_varies else ".")
                + " In 16 bits a near-tie can cause that; --dtype float32 will tell."
            )
    return status


def _check_outputs(json: Path, chart: Path | None) -> None:
    """Fail now rather than after the measurement."""
    for path in filter(None, (json, chart)):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(
                f"cannot write {path}: it is not a file in an existing folder"
            )
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: permission denied")
    if chart and chart.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart {chart} must end in .png, .svg or .pdf")
    if chart and find_spec("matplotlib") is None:
        raise ValueError("--chart needs matplotlib: pip install matplotlib")


def _at_least(low: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < low:
            raise argparse.ArgumentTypeError(f"{text} is less than {low}")
        return int(text)

    return integer
