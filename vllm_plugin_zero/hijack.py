"""Reversible patches, for the few places where vLLM offers no hook.

A patch lives with the feature that needs it. A module declares its patches with
`patches`, and nothing changes until `install` names that module.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any, Literal, get_args
from weakref import WeakValueDictionary

Mode = Literal["add", "replace", "wrap"]
Original = Callable[..., Any]
_ABSENT: Any = object()


class HijackError(RuntimeError):
    """A patch does not fit its target."""


@dataclass(frozen=True, eq=False)
class Hijack:
    """One applied patch."""

    target: Any
    name: str
    mode: Mode
    reason: str
    patch: Any = field(repr=False)
    # The entry of the target's own namespace: absent if added or inherited.
    _displaced: Any = field(repr=False)

    def __str__(self) -> str:
        return f"{_label(self.target, self.name)} ({self.mode}): {self.reason}"


# A wrapper of an object's method owns its record, so that the object can still be
# freed: it may be a model. `_kept` owns the other records.
_applied: WeakValueDictionary[tuple[int, str], Hijack] = WeakValueDictionary()
_kept: set[Hijack] = set()
_declared: dict[str, list[Callable[[], Hijack]]] = {}  # By module.
# The target for adding a stub of a module: its attributes are `sys.modules`' entries.
MODULES = type("sys.modules", (), {})()
MODULES.__dict__ = sys.modules


def apply_hijack(
    target: Any, name: str, patch: Any, *, reason: str, mode: Mode = "replace"
) -> Hijack:
    """Add, replace or wrap the attribute `name` of a module, class or object.

    A wrapping patch is called with the original as its first argument. A patch's
    parameter names state the signature that it was written for; `*args` and
    `**kwargs` stand for any further ones. Static and class methods keep their kind.
    """
    label = _label(target, name)
    if mode not in get_args(Mode):
        raise ValueError(f"mode={mode!r} is not one of {get_args(Mode)}")
    if not reason.strip():
        raise ValueError(f"the patch of {label} needs a reason")
    if (earlier := _applied.get((id(target), name))) is not None:
        if earlier.patch == patch and earlier.mode == mode:
            return earlier
        raise HijackError(f"cannot patch one name twice; already patched: {earlier}")

    # An object's method comes bound; a class's must stay a plain function.
    look_up: Any = inspect.getattr_static if isinstance(target, type) else getattr
    present = look_up(target, name, _ABSENT)
    if mode == "add":
        if present is not _ABSENT:
            raise HijackError(f"cannot add {label}: it exists already")
        value = patch
    elif present is _ABSENT:
        raise HijackError(f"cannot {mode} {label}: it does not exist")
    elif isinstance(target, type) and isinstance(present, staticmethod | classmethod):
        plain = patch.__func__ if isinstance(patch, staticmethod | classmethod) else patch
        value = type(present)(_fit(label, present.__func__, plain, mode))
    else:
        value = _fit(label, present, patch, mode)

    hijack = Hijack(target, name, mode, reason, patch, vars(target).get(name, _ABSENT))
    setattr(target, name, value)
    _applied[id(target), name] = hijack
    if mode == "wrap" and not isinstance(target, type | ModuleType):
        value.hijack = hijack
    else:
        _kept.add(hijack)
    return hijack


def undo_hijack(target: Any, name: str) -> None:
    """Restore exactly what `apply_hijack` found."""
    hijack = _applied.pop((id(target), name), None)
    if hijack is None:
        raise HijackError(f"cannot undo {_label(target, name)}: it is not patched")
    _kept.discard(hijack)
    if hijack._displaced is _ABSENT:
        delattr(target, name)
    else:
        setattr(target, name, hijack._displaced)


@contextmanager
def hijacked(
    target: Any, name: str, patch: Any, *, reason: str, mode: Mode = "replace"
) -> Iterator[None]:
    """`apply_hijack` for the length of a `with` block."""
    in_force = (id(target), name) in _applied
    apply_hijack(target, name, patch, reason=reason, mode=mode)
    try:
        yield
    finally:
        if not in_force:  # Otherwise whoever applied the same patch first undoes it.
            undo_hijack(target, name)


def patches(target: Any, name: str, mode: Mode = "wrap") -> Callable[[Any], Any]:
    """Declare a patch. Its reason is the first line of its docstring, or its module's."""

    def declare(patch: Any) -> Any:
        module = getattr(patch, "fget", patch).__module__
        reason, *_ = (patch.__doc__ or sys.modules[module].__doc__ or module).splitlines()
        apply = functools.partial(apply_hijack, reason=reason, mode=mode)
        _declared.setdefault(module, []).append(lambda: apply(target, name, patch))
        return patch

    return declare


def install(*modules: str) -> None:
    """Import these modules of the package, and apply the patches that they declare."""
    for module in modules:
        for apply in _declared[import_module(f"{__package__}.{module}").__name__]:
            apply()


def list_hijacks() -> list[Hijack]:
    """The patches in force in this process, oldest first."""
    return list(_applied.values())


def _fit(label: str, original: Any, patch: Any, mode: Mode) -> Any:
    """Check `patch` against `original`, and return what takes its place."""
    if mode == "replace":
        if callable(original) and callable(patch):
            _check_signature(label, original, patch)
        return patch
    if not callable(original):
        raise HijackError(f"cannot wrap {label}: it is not callable")
    _check_signature(label, original, functools.partial(patch, original))

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return patch(original, *args, **kwargs)

    return wrapped


def _check_signature(label: str, original: Original, patch: Any) -> None:
    try:
        found = list(inspect.signature(original).parameters)
    except ValueError:  # Some built-ins have no signature to compare.
        return
    parameters = inspect.signature(patch).parameters.values()
    expected = [
        p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    open_ended = len(expected) < len(parameters)
    if (found[: len(expected)] if open_ended else found) != expected:
        raise HijackError(
            f"the signature of {label} has changed: the patch expects "
            f"({', '.join(expected)}), but it takes ({', '.join(found)})"
        )


def _label(target: Any, name: str) -> str:
    if isinstance(target, type):
        return f"{target.__module__}.{target.__qualname__}.{name}"
    return f"{getattr(target, '__name__', type(target).__name__)}.{name}"
