"""Patches that mend faults of vLLM on our platforms.

Each has a test that fails once a supported release no longer needs the patch.
"""

from importlib import import_module


def apply() -> None:
    """A worker applies `placeholder_drafts`, which imports the speculators."""
    for name in (
        *("cache_reset", "ntk_length", "open_streams", "position_tables"),
        *("query_scaling", "recurrent_prefills", "stop_ids"),
    ):
        import_module(f"{__name__}.{name}").apply()
