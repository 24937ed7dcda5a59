"""`vllm-zero bench`: does the switch help this model?"""

import argparse
import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_plugin_zero.cli.engine_flags import check_syntax, check_values, separate_process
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
    with separate_process() as call:
        # First, because the value of a misspelt flag may have been taken for the model.
        if engine_flags:
            call(check_syntax, engine_flags, args.own_flags)
        length = args.input_len + args.output_len
        config = _config(args.model, max(args.batch_sizes), length)
        # Prefill is timed apart and subtracted, so it must cost the same each time.
        kwargs = config.llm_kwargs() | {"enable_prefix_caching": False}
        if engine_flags:
            call(check_values, engine_flags, kwargs, length)

    vocab = config.hf_config.get_text_config().vocab_size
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


def _config(model: str, batch_size: int, length: int) -> ZeroConfig:
    config = ZeroConfig(model, max_num_seqs=batch_size, max_model_len=length + _HEADROOM)
    if length > config.max_model_len:
        raise ValueError(
            f"--input-len and --output-len add up to {length} tokens, but {model} "
            f"takes {config.max_model_len}"
        )
    return config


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
