"""Patches that mend faults of vLLM on our platforms.

Each has a test that fails once a supported release no longer needs the patch.
"""

from vllm_plugin_zero.upstream.patches import open_streams


def apply() -> None:
    open_streams.apply()
