"""Parses the flags that `vllm-zero` passes on to vLLM."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from vllm_plugin_zero.cpu.refusals import is_gguf, refusal_within
from vllm_plugin_zero.hijack import hijacked


def refusal_of(model: str, error: Exception) -> str | None:
    """The refusal behind an error in configuring `model`, if it is one."""
    gguf = "vLLM cannot read GGUF. Use a safetensors checkpoint."
    return refusal_within(error) or (gguf if is_gguf(model) else None)


def engine_args(
    flags: Sequence[str], defaults: Mapping[str, Any], own_flags: Sequence[str] = ()
) -> Any:
    """vLLM's `EngineArgs`. A misspelt flag gets the nearest of its and `own_flags`."""
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(**defaults)
    return EngineArgs.from_cli_args(_parse(parser, parser, flags, own_flags))


def parse_serve(flags: Sequence[str]) -> Any:
    """As `vllm serve` does, with the server's own flags and `--config`."""
    import yaml
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    serve = make_arg_parser(parser.add_subparsers().add_parser("serve"))
    serve.set_defaults(model=None)
    # vLLM reads the file only if its name is a word of its own.
    words = [
        w for f in flags for w in (f.split("=", 1) if f.startswith("--config=") else [f])
    ]
    try:
        parsed = _parse(parser, serve, ["serve", *words], ["--device"])
    except (yaml.YAMLError, AttributeError, UnicodeError) as error:
        raise ValueError(
            f"--config is no YAML mapping of flags to values: {error}"
        ) from None
    parsed.model = parsed.model_tag or parsed.model
    if parsed.model is None:
        raise ValueError("the command names no model")
    return parsed


def _parse(
    parser: Any, inner: Any, flags: Sequence[str], own_flags: Sequence[str]
) -> Any:
    """`inner` is the parser, or the subparser, that has the flags."""

    def refuse(self: Any, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            known = [*own_flags, *inner._option_string_actions]
            nearest = [
                match
                for flag in re.findall(r"(?<= )--?[a-zA-Z][\w-]*", message)
                for match in difflib.get_close_matches(flag, known, n=1)
            ]
            if nearest:
                message += f". Did you mean {' and '.join(nearest)}?"
        raise ValueError(message)

    reason = "argparse would print its whole usage and exit"
    try:
        with hijacked(type(parser), "error", refuse, reason=reason):
            return parser.parse_args(list(flags))
    except IndexError:  # vLLM reads past the end for the value of a dotted flag.
        raise ValueError(f"argument {flags[-1]}: expected one argument") from None
