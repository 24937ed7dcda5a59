"""KV blocks for a burst's later rounds, out of those that vLLM's schedule left free."""

from bisect import bisect_right
from collections.abc import Sequence

from vllm.utils.math_utils import cdiv
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager, MambaManager
from vllm.v1.request import Request

from vllm_plugin_zero.engine.messages import StepPlan
from vllm_plugin_zero.upstream.scheduler import BaseScheduler


def reserve_rounds(
    scheduler: BaseScheduler,
    step: SchedulerOutput,
    starts: dict[Request, int],
    plan: StepPlan,
) -> int:
    """Add blocks to a step for as many of the planned rounds as fit, and return that.

    vLLM has already admitted and preempted as it would without bursts, so a burst
    shrinks before any request goes short. The result is 0 if not even one round fits.
    """
    coordinator, width = scheduler.kv_cache_manager.coordinator, plan.drafts + 1
    names = [request.request_id for request in starts]
    # Steps that are queued behind a burst are scheduled before its blocks can be freed.
    queued = scheduler.vllm_config.max_concurrent_batches - 1
    headroom = queued * (scheduler.num_spec_tokens + 1)

    caches = coordinator.single_type_managers
    recurrent = [cache for cache in caches if isinstance(cache, MambaManager)]
    # A request keeps the one block of a ring buffer, however long it grows.
    attending = [
        c for c in caches if not isinstance(c, MambaManager | CircularBufferManager)
    ]
    # A recurrent state's cache gives a request only one new block in a step.
    own = scheduler.num_spec_tokens + 1 if plan.leaders else 0
    least = int(plan.replaces_step)
    spans = (max((cache.block_size - own) // width, least) for cache in recurrent)
    if not (rounds := min([plan.rounds, *spans])):
        return 0

    def lengths(rounds: int, beyond: int = 0) -> list[int]:
        ahead, limit = rounds * width + beyond, scheduler.max_model_len
        return [min(start + ahead, limit) for start in starts.values()]

    def with_lookahead(rounds: int) -> list[int]:
        extends = rounds > plan.replaces_step
        return lengths(rounds, scheduler.num_lookahead_tokens + headroom * extends)

    def missing_blocks(rounds: int) -> int:
        needs = [(cache, with_lookahead(rounds), 0) for cache in attending]
        needs += [(c, lengths(rounds), c.num_speculative_blocks) for c in recurrent]
        return sum(
            max(cdiv(length, cache.block_size) + more - len(cache.req_to_blocks[name]), 0)
            for cache, tokens, more in needs
            for name, length in zip(names, tokens, strict=True)
        )

    free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    if not (missing := missing_blocks(rounds)):
        return rounds
    if missing > free:
        rounds = bisect_right(range(1, rounds), free, key=missing_blocks)
    if not rounds:
        return 0
    cached = step.scheduled_cached_reqs
    new = {request.req_id: request for request in step.scheduled_new_reqs}
    places = {name: index for index, name in enumerate(cached.req_ids)}
    for name, *ends in zip(names, with_lookahead(rounds), lengths(rounds), strict=True):
        if not any(added := coordinator.allocate_new_blocks(name, *ends)):
            continue
        if name in new:
            new[name].block_ids = _extended(new[name].block_ids, added)
        else:
            granted = cached.new_block_ids[places[name]] or [[]] * len(added)
            cached.new_block_ids[places[name]] = _extended(granted, added)
    if to_zero := scheduler.take_blocks_to_zero():
        step.new_block_ids_to_zero = [*(step.new_block_ids_to_zero or ()), *to_zero]
    return rounds


def _extended(
    granted: Sequence[list[int]], added: Sequence[list[KVCacheBlock]]
) -> tuple[list[int], ...]:
    return tuple(
        [*ids, *(block.block_id for block in blocks)]
        for ids, blocks in zip(granted, added, strict=True)
    )
