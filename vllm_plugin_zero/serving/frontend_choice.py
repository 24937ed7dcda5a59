"""With VLLM_USE_RUST_FRONTEND=auto, vLLM 0.36 avoids Rust for any unknown plugin."""

from typing import Any

from vllm.entrypoints.launchers import frontend_selection

from vllm_plugin_zero.hijack import Original, patches
from vllm_plugin_zero.upstream import names


@patches(frontend_selection, names.IS_NEUTRAL)
def _neutral(original: Original, plugin: Any) -> bool:
    return plugin.module == "vllm_plugin_zero" or original(plugin)
