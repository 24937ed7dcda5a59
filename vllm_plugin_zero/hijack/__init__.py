"""Reversible patches, for the few places where vLLM offers no hook.

Each other module here holds one patch and an `apply()`. Importing patches nothing.
"""

from vllm_plugin_zero.hijack.registry import (
    Hijack,
    HijackError,
    apply_hijack,
    list_hijacks,
    undo_hijack,
)

__all__ = ["Hijack", "HijackError", "apply_hijack", "list_hijacks", "undo_hijack"]
