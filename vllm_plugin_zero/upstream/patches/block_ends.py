"""Lets a recurrent model's prefill pass a block's end just before the prompt's end.

A chunk that starts inside a block must stop at the block's end, where the state is
cached. Multi-module MTP forbids a stop so near the prompt's end, so vLLM would wait
forever. The block wins: at worst, the later modules' drafts are accepted less often.
"""

from collections.abc import Callable

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.upstream.releases import installed_release

_OLD = installed_release() == "0.35"
HOOK = "_reserve_prefill_lookahead" if _OLD else "_clip_prefill_chunk_end"


def apply() -> None:
    reason = "end a chunk at a block of recurrent state, even within MTP's lookahead"
    apply_hijack(Scheduler, HOOK, _clip, mode="wrap", reason=reason)


def _clip(
    original: Callable[..., int],
    self: Scheduler,
    request: Request,
    num_computed_tokens: int,
    num_new_tokens: int,
) -> int:
    if count := original(self, request, num_computed_tokens, num_new_tokens):
        return count
    end = num_computed_tokens + num_new_tokens
    stuck = (
        self.need_mamba_block_aligned_split
        and end % self.cache_config.block_size == 0
        and request.num_tokens - end < self.num_prefill_lookahead
    )
    return num_new_tokens if stuck else 0
