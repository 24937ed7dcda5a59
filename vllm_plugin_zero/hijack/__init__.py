"""Reversible patches, for the few places where vLLM offers no hook.

A patch lives with the feature that needs it, in a module with an `apply()`.
"""

from vllm_plugin_zero.hijack.registry import (
    Hijack,
    HijackError,
    apply_hijack,
    hijacked,
    list_hijacks,
    undo_hijack,
)

__all__ = [
    "Hijack",
    "HijackError",
    "apply_hijack",
    "hijacked",
    "list_hijacks",
    "undo_hijack",
]
