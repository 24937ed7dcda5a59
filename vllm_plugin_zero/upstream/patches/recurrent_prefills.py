"""Mends two faults in how vLLM schedules the prefills of a recurrent model with MTP."""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_plugin_zero.hijack import Original, apply_hijack, hijacked, patches
from vllm_plugin_zero.upstream.releases import installed_release

_OLD = installed_release() == "0.35"
CLIP = "_reserve_prefill_lookahead" if _OLD else "_clip_prefill_chunk_end"
_REASON = "mend the prefills of a recurrent model that speculates"


@patches(Scheduler, "__init__")
def _init(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    # Other engines are spared these wrappers, one of which runs for each request.
    if self.has_mamba_layers and self.num_spec_tokens:
        for name, patch in (CLIP, _clip), ("add_request", _add), ("schedule", _schedule):
            apply_hijack(Scheduler, name, patch, mode="wrap", reason=_REASON)


def _clip(
    original: Original,
    self: Scheduler,
    request: Request,
    num_computed_tokens: int,
    num_new_tokens: int,
) -> int:
    """A chunk that starts inside a block must stop at the block's end, where the state is
    cached. Multi-module MTP forbids a stop so near the prompt's end, so vLLM would wait
    forever. The block wins: at worst, the later modules' drafts are accepted less often.
    """
    if count := original(self, request, num_computed_tokens, num_new_tokens):
        return count
    end = num_computed_tokens + num_new_tokens
    stuck = (
        self.need_mamba_block_aligned_split
        and end % self.cache_config.block_size == 0
        and request.num_tokens - end < self.num_prefill_lookahead
    )
    return num_new_tokens if stuck else 0


def _add(original: Original, self: Scheduler, request: Request) -> None:
    original(self, request)
    if request.num_tokens == 1 and self.has_mamba_layers and self.num_spec_tokens:
        vars(self).setdefault("zero_one_token_prompts", []).append(request)


def _schedule(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """vLLM pads a one-token prompt with drafts, so that its step fits a decode graph.
    With no state to start from, the row runs as a prefill, which cannot take drafts back.
    """
    prompts = getattr(self, "zero_one_token_prompts", [])
    prompts[:] = (r for r in prompts if r.num_tokens == 1 and not r.is_finished())
    if not prompts:
        return original(self, *args, **kwargs)
    # vLLM pads nothing while a table gives the number of drafts for each batch size.
    table = self.dynamic_sd_lookup or [self.num_spec_tokens] * (
        self.max_num_running_reqs + 1
    )
    with hijacked(self, "dynamic_sd_lookup", table, reason=_REASON):
        return original(self, *args, **kwargs)
