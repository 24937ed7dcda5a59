"""Keeps placeholder drafts out of a one-token prompt's recurrent state.

vLLM pads a newcomer with one token to compute, so that its step fits a decode graph.
With no state to start from, the row runs as a prefill, which cannot take drafts back.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_plugin_zero.hijack import apply_hijack, hijacked

_REASON = "do not pad a one-token prompt of a recurrent model with drafts"


def apply() -> None:
    apply_hijack(Scheduler, "add_request", _add_request, mode="wrap", reason=_REASON)
    apply_hijack(Scheduler, "schedule", _schedule, mode="wrap", reason=_REASON)


def _add_request(
    original: Callable[..., None], self: Scheduler, request: Request
) -> None:
    original(self, request)
    if request.num_tokens == 1 and self.has_mamba_layers and self.num_spec_tokens:
        vars(self).setdefault("zero_one_token_prompts", []).append(request)


def _schedule(
    original: Callable[..., Any], self: Scheduler, *args: Any, **kwargs: Any
) -> Any:
    prompts = getattr(self, "zero_one_token_prompts", [])
    prompts[:] = (r for r in prompts if r.num_tokens == 1 and not r.is_finished())
    if not prompts:
        return original(self, *args, **kwargs)
    # vLLM pads nothing while a table gives the number of drafts for each batch size.
    table = [self.num_spec_tokens] * (self.max_num_running_reqs + 1)
    with hijacked(
        self, "dynamic_sd_lookup", self.dynamic_sd_lookup or table, reason=_REASON
    ):
        return original(self, *args, **kwargs)
