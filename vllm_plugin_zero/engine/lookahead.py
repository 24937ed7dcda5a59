"""KV blocks for a burst's later rounds, out of those that vLLM's schedule left free."""

from bisect import bisect_right

from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from vllm_plugin_zero.upstream.scheduler import BaseScheduler


def reserve_rounds(
    scheduler: BaseScheduler, step: SchedulerOutput, rounds: int, width: int
) -> int:
    """Add blocks to a step of decodes for as many of `rounds` as fit, and return that.

    vLLM has already admitted and preempted as it would without bursts, so a burst
    shrinks before any request goes short. The result is 0 if not even one round fits.
    """
    cached, coordinator = (
        step.scheduled_cached_reqs,
        scheduler.kv_cache_manager.coordinator,
    )
    # Steps that are queued behind a burst are scheduled before its blocks can be freed.
    queued = scheduler.vllm_config.max_concurrent_batches - 1
    headroom = queued * (scheduler.num_spec_tokens + 1)

    recurrent = [
        c for c in coordinator.single_type_managers if isinstance(c, MambaManager)
    ]
    attending = [c for c in coordinator.single_type_managers if c not in recurrent]
    # A recurrent state's cache gives a request only one new block at a time.
    rounds = min([rounds, *(max(cache.block_size // width, 1) for cache in recurrent)])

    def lengths(rounds: int, beyond: int = 0) -> list[int]:
        ahead, limit = rounds * width + beyond, scheduler.max_model_len
        return [min(computed + ahead, limit) for computed in cached.num_computed_tokens]

    def with_lookahead(rounds: int) -> list[int]:
        return lengths(rounds, scheduler.num_lookahead_tokens + headroom * (rounds > 1))

    def missing_blocks(rounds: int) -> int:
        needs = [(cache, with_lookahead(rounds), 0) for cache in attending]
        needs += [(c, lengths(rounds), c.num_speculative_blocks) for c in recurrent]
        return sum(
            max(cdiv(length, cache.block_size) + more - len(cache.req_to_blocks[name]), 0)
            for cache, tokens, more in needs
            for name, length in zip(cached.req_ids, tokens, strict=True)
        )

    free = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
    if not (missing := missing_blocks(rounds)):
        return rounds
    if missing > free:
        rounds = bisect_right(range(1, rounds), free, key=missing_blocks)
    pairs = zip(with_lookahead(rounds), lengths(rounds), strict=True) if rounds else ()
    for index, (length, scored) in enumerate(pairs):
        added = coordinator.allocate_new_blocks(cached.req_ids[index], length, scored)
        if any(added):
            granted = cached.new_block_ids[index] or [[]] * len(added)
            cached.new_block_ids[index] = tuple(
                [*ids, *(block.block_id for block in blocks)]
                for ids, blocks in zip(granted, added, strict=True)
            )
    if to_zero := scheduler.take_blocks_to_zero():
        step.new_block_ids_to_zero = [*(step.new_block_ids_to_zero or ()), *to_zero]
    return rounds
