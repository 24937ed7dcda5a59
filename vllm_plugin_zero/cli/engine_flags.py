"""Checks the flags that `vllm-zero` passes on to vLLM, without an engine."""

import difflib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Any, NoReturn


@contextmanager
def separate_process() -> Iterator[Callable[..., Any]]:
    """Yields `call(function, *args)`, whose process starts at the first call.

    vLLM's import and configuration change the environment, which the engines would
    inherit, and hold memory that they need.
    """
    with ProcessPoolExecutor(1, get_context("spawn"), _quieten) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def check_syntax(flags: Sequence[str], own_flags: Sequence[str]) -> None:
    """Raise ValueError unless vLLM can parse `flags`, and suggest the nearest ones."""
    parse(flags, own_flags, {})


def check_values(flags: Sequence[str], defaults: Mapping[str, Any], length: int) -> None:
    """Raise ValueError unless `flags` make an engine for requests of `length` tokens."""
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    parsed = parse(flags, (), defaults)
    try:
        arguments = EngineArgs.from_cli_args(parsed)
        config = arguments.create_engine_config(UsageContext.LLM_CLASS)
    except Exception as error:  # vLLM raises many kinds, and not all can be pickled.
        raise ValueError(f"vLLM refuses {' '.join(flags)}: {error}") from None
    if length > (limit := config.model_config.max_model_len):
        raise ValueError(
            f"--input-len and --output-len add up to {length} tokens, but "
            f"--max-model-len is {limit}"
        )


def parse(
    flags: Sequence[str], own_flags: Sequence[str], defaults: Mapping[str, Any]
) -> Any:
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(**defaults)
    return _parse(parser, parser, flags, own_flags)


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

    def refuse(message: str) -> NoReturn:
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

    parser.error = inner.error = refuse
    try:
        return parser.parse_args(list(flags))
    except IndexError:  # vLLM reads past the end for the value of a dotted flag.
        raise ValueError(f"argument {flags[-1]}: expected one argument") from None


def _quieten() -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
