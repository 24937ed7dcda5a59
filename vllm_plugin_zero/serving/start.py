"""Patches how a server starts."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from vllm.config import SchedulerConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_plugin_zero.engine.setup import SCHEDULER
from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.upstream import names


def apply() -> None:
    reason = "spare `LLM` and the workers the second that importing the handlers takes"
    apply_hijack(AsyncLLM, "__init__", _init, mode="wrap", reason=reason)
    reason = "the warning about a scheduler without async scheduling is untrue of ours"
    apply_hijack(SchedulerConfig, "get_scheduler_cls", _ours, mode="wrap", reason=reason)


def _init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    from vllm_plugin_zero.serving import stream_status, token_by_token

    stream_status.apply()
    token_by_token.apply()
    original(self, *args, **kwargs)


def _ours(original: Callable[..., type], self: SchedulerConfig) -> type:
    ours = self.scheduler_cls == SCHEDULER
    return resolve_obj_by_qualname(SCHEDULER) if ours else original(self)


def leave_the_choice_of_frontend() -> None:
    """With VLLM_USE_RUST_FRONTEND=auto, vLLM 0.36 avoids Rust for any unknown plugin."""
    reason = "the engine itself does all that requests need of the plugin"
    module = import_module(names.FRONTEND_SELECTION)
    apply_hijack(module, names.IS_NEUTRAL, _neutral, mode="wrap", reason=reason)


def _neutral(original: Callable[..., bool], plugin: Any) -> bool:
    return plugin.module == "vllm_plugin_zero" or original(plugin)
