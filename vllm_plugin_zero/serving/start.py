"""Patches how a server starts."""

from typing import Any

from vllm.config import SchedulerConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.engine.async_llm import AsyncLLM

from vllm_plugin_zero.engine.setup import SCHEDULER
from vllm_plugin_zero.hijack import Original, install, patches


@patches(AsyncLLM, "__init__")
def _init(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """Patch the HTTP handlers. `LLM` is spared the second that their import takes."""
    install("serving.stream_status", "serving.token_by_token")
    original(self, *args, **kwargs)


@patches(SchedulerConfig, "get_scheduler_cls")
def _ours(original: Original, self: SchedulerConfig) -> type:
    """The warning about a scheduler without async scheduling is untrue of ours."""
    ours = self.scheduler_cls == SCHEDULER
    return resolve_obj_by_qualname(SCHEDULER) if ours else original(self)
