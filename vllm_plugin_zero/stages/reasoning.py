"""A structured request's state on arrival, which the scheduler sends to the workers."""

from typing import Any, NamedTuple


class Reasoning(NamedTuple):
    """What the front end said about a request's reasoning section."""

    ended: bool | None = None
    parser_kwargs: dict[str, Any] | None = None
