"""Patches that mend faults of vLLM on our platforms.

Each has a test that fails once a supported release no longer needs the patch.
"""

from vllm_plugin_zero.upstream.patches import (
    cache_reset,
    ntk_length,
    open_streams,
    position_tables,
    query_scaling,
    recurrent_prefills,
    stop_ids,
)


def apply() -> None:
    """A worker applies `placeholder_drafts`, which imports the speculators."""
    cache_reset.apply()
    ntk_length.apply()
    open_streams.apply()
    position_tables.apply()
    query_scaling.apply()
    recurrent_prefills.apply()
    stop_ids.apply()
