"""`vllm-zero bench`: does the switch help this model?"""

import argparse
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from vllm_plugin_zero.cli.engine_flags import engine_args, refusal_of
from vllm_plugin_zero.cli.harness import Comparison, compare, off_and_on, random_workload
from vllm_plugin_zero.config import ZeroConfig

# Keeps speculating rounds clear of the model's length limit, where they stop.
_HEADROOM = 256


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="compare decoding with the switch off and on",
        description="Decodes random prompts greedily, with the switch off, off again "
        "and on. Any other flag, such as --dtype or --speculative-config, goes to vLLM. "
        "Exits with 1 if the switch changed tokens that the control did not.",
        allow_abbrev=False,
    )
    parser.add_argument("model", help="a model folder or hub name")
    parser.add_argument("--batch-sizes", type=_at_least(1), nargs="+", default=[1, 8])
    parser.add_argument("--input-len", type=_at_least(1), default=32)
    parser.add_argument("--output-len", type=_at_least(2), default=128)
    parser.add_argument("--repeats", type=_at_least(1), default=5)
    parser.add_argument("--json", type=Path, default=Path("vllm-zero-bench.json"))
    parser.add_argument("--chart", type=Path, help="also draw a .png, .svg or .pdf")
    parser.add_argument(
        "--sequential", action="store_true", help="on a CPU too, run one engine at a time"
    )
    parser.set_defaults(run=run, own_flags=list(parser._option_string_actions))


def run(args: argparse.Namespace, engine_flags: list[str]) -> int:
    _check_outputs(args.json, args.chart)
    # vLLM's import and configuration change the environment, which the engines would
    # inherit, and hold memory that they need.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        kwargs, vocab = pool.submit(_configure, args, engine_flags).result()
    workloads = [
        random_workload(batch, args.input_len, args.output_len, vocab)
        for batch in sorted(set(args.batch_sizes))
    ]
    comparison = compare(
        off_and_on(kwargs, engine_flags), workloads, args.repeats, args.sequential
    )

    print(comparison.table())
    comparison.save(
        args.json,
        model=args.model,
        input_len=args.input_len,
        output_len=args.output_len,
        engine_flags=engine_flags,
    )
    print(f"Saved {args.json}")
    if args.chart:
        from vllm_plugin_zero.cli.chart import draw  # matplotlib is optional.

        draw(comparison, args.model).savefig(args.chart)
        print(f"Saved {args.chart}")
    return _judge(comparison)


def _configure(args: argparse.Namespace, flags: list[str]) -> tuple[dict[str, Any], int]:
    """Check `flags`. Returns the arguments for `LLM`, and the size of the vocabulary."""
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    from vllm.usage.usage_lib import UsageContext

    # First, because the value of a misspelt flag may have been taken for the model.
    given = engine_args(flags, {"model": args.model}, args.own_flags)
    length = args.input_len + args.output_len
    try:
        model = given.create_model_config()
        kwargs = ZeroConfig(
            args.model,
            max_num_seqs=max(args.batch_sizes),
            max_model_len=min(length + _HEADROOM, model.max_model_len),
            hf_config=model.hf_config,
        ).llm_kwargs()
        # Prefill is timed apart and subtracted, so it must cost the same each time.
        kwargs["enable_prefix_caching"] = False
        engine_args(flags, kwargs).create_engine_config(UsageContext.LLM_CLASS)
    except Exception as error:  # vLLM raises many kinds, and not all can be pickled.
        cause = refusal_of(args.model, error) or error
        raise ValueError(f"cannot run {args.model}: {cause}") from None
    if length > model.max_model_len:
        raise ValueError(
            f"--input-len and --output-len add up to {length} tokens, but "
            f"--max-model-len is {model.max_model_len}"
        )
    return kwargs, model.get_vocab_size()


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
