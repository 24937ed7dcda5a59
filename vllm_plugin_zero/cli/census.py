"""`vllm-zero census`: which of vLLM's generating architectures would burst?"""

import argparse
import os
import tempfile
import tomllib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_plugin_zero.cli import verdict
from vllm_plugin_zero.metrics.cards import CARDS

_FLAGS = "--skip-tokenizer-init", "--max-model-len", "448", "--dtype", "bfloat16"


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "census",
        help="say which architectures would burst",
        description="Gives the doctor's verdict on each generating architecture of the "
        "installed vLLM, at its default configuration. Takes a few minutes.",
    )
    parser.add_argument("architectures", nargs="*", help="by default, all")
    parser.add_argument("--device", type=str.lower, choices=CARDS, default="h100")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace, rest: list[str]) -> int:
    if rest:
        raise ValueError(f"unrecognized arguments: {' '.join(rest)}")
    os.environ["HF_HUB_OFFLINE"] = "1"  # Some defaults name a tower on the hub.
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    verdict.prepare(args.device)
    from vllm_plugin_zero.upstream.registry import generating_architectures

    known = generating_architectures()
    if unknown := [name for name in args.architectures if name not in known]:
        raise ValueError(f"vLLM has no generating architecture {', '.join(unknown)}")
    counts: Counter[str] = Counter()
    for name in args.architectures or known:
        outcome, detail = _judge(name)
        counts[outcome] += 1
        print(f"{name:<48} {outcome}{detail and f' ({detail})'}", flush=True)
    print(f"\nOf {counts.total()} architectures, on {verdict.device_name()}:")
    for outcome, count in counts.most_common():
        print(f"{count:5} {outcome}")
    return 0


def _judge(architecture: str) -> tuple[str, str]:
    """The outcome to count, and any detail."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            _default_config(architecture).to_json_file(Path(folder, "config.json"), False)
            found = verdict.judge([folder, *_FLAGS])
    except Exception:  # A configuration class can raise anything.
        return _by_its_imports(architecture)
    if found.doubt is not None:
        return _by_its_imports(architecture)
    if found.outcome == "burst":
        return "burst", ""
    reason, _, advice = found.reason.partition(". ")
    return f"{found.outcome}: {reason}", advice


def _by_its_imports(architecture: str) -> tuple[str, str]:
    """For an architecture that cannot be built without a checkpoint's configuration.

    No blocker is named, since a checkpoint may not use all that the code offers.
    """
    from vllm_plugin_zero.upstream.registry import special_parts

    try:
        parts = special_parts(architecture)
    except Exception as error:  # As for a package that the model needs.
        parts = [verdict.one_line(error)]
    if parts:
        return "unknown without a checkpoint", ", ".join(parts)
    return "burst, expected: its code has only plain attention", ""


def _default_config(architecture: str) -> Any:
    config = next(_config_classes(architecture))()
    config.architectures = [architecture]
    text = config.get_text_config()
    fields = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
    text.update(fields.get(text.model_type, {}))
    return config


def _config_classes(architecture: str) -> Iterator[type]:
    import transformers
    from vllm.transformers_utils import configs

    if hasattr(transformers, architecture):
        yield getattr(transformers, architecture).config_class
    name = architecture.partition("For")[0].removesuffix("Model").lower() + "config"
    for package in (configs, transformers):
        yield from (getattr(package, n) for n in package.__all__ if n.lower() == name)
