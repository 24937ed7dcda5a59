"""Finds the engine options that nobody has listed as fit for bursts."""

import dataclasses
import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs


@cache
def listed() -> dict[str, list[str]]:
    """The fields of each of vLLM's configuration classes, by the name of the class."""
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def unlisted_option(config: VllmConfig) -> str | None:
    """The first that is off its default, as a user types its flag."""
    return next(_unlisted(config, section=""), None)


def _unlisted(config: Any, section: str) -> Iterator[str]:
    known = next(listed()[c.__name__] for c in type(config).__mro__ if _is_listed(c))
    for field in dataclasses.fields(config):
        spec = field.default
        derived = not field.init or (isinstance(spec, FieldInfo) and spec.init is False)
        if derived or field.name in known or field.name.startswith("_"):
            continue
        value, default = getattr(config, field.name), _default(field)
        if any(map(_is_listed, type(value).__mro__)):
            yield from _unlisted(value, section or field.name)
        # vLLM turns a switch that was left open into False.
        elif value != default and not (default is None and value is False):
            yield _flag(section, field.name, value)


def _is_listed(kind: type) -> bool:
    return kind.__name__ in listed()


def _default(field: dataclasses.Field[Any]) -> Any:
    if isinstance(field.default, FieldInfo):
        return field.default.get_default(call_default_factory=True)
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return field.default


def _flag(section: str, name: str, value: object) -> str:
    flags = EngineArgs.__dataclass_fields__
    # The draft's options share some names with the target's.
    if section in flags and (section == "speculative_config" or name not in flags):
        return f"--{section.replace('_', '-')}.{name}"
    return f"--{'no-' * (value is False)}{name.replace('_', '-')}"
