"""Patches that mend faults of vLLM on our platforms.

Each has a test that fails once a supported release no longer needs the patch.
"""

from vllm_plugin_zero.upstream.patches import (
    block_ends,
    cache_reset,
    ntk_length,
    one_token_prompts,
    open_streams,
    position_tables,
    query_scaling,
    stop_ids,
)


def apply() -> None:
    block_ends.apply()
    cache_reset.apply()
    ntk_length.apply()
    one_token_prompts.apply()
    open_streams.apply()
    position_tables.apply()
    query_scaling.apply()
    stop_ids.apply()
