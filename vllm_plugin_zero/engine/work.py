"""The FLOPs and bytes of a step or a burst, by vLLM's analytic model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.perf import ExecutionContext, ModelMetrics, PerfStats

from vllm_plugin_zero.engine.record import Rounds
from vllm_plugin_zero.executor.buffers import ACCEPTED, DRAFTED


class Row(NamedTuple):
    """One request's part in a step."""

    request_id: str
    is_prefill: bool
    computed: int  # Tokens in the KV cache beforehand; for a decode, an upper bound.
    width: float  # Tokens that the model ran in a round, on average.
    rounds: int = 1
    tokens: int = 0  # Tokens generated.
    drafted: int = 0
    accepted: int = 0


def computed_tokens(step: SchedulerOutput) -> dict[str, int]:
    """Each scheduled request's tokens in the KV cache, before the step."""
    cached = step.scheduled_cached_reqs
    computed = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    return computed | {r.req_id: r.num_computed_tokens for r in step.scheduled_new_reqs}


def burst_rows(rounds: Rounds, computed: Mapping[str, int]) -> list[Row]:
    """For the members that are in `computed`."""
    scored = sum(span.rounds * (span.drafts + 1) for span in rounds.spans)
    rows, width = [], scored / max(rounds.number, 1)
    for index, name in enumerate(rounds.members):
        counts = [rounds.attended[index], rounds.gained[index]]
        if rounds.log is not None:
            counts += rounds.log[index][:, [DRAFTED, ACCEPTED]].sum(0).tolist()
        if name in computed:
            rows.append(Row(name, False, computed[name], width, *counts))
    return rows


def step_work(model: ModelMetrics, rows: Sequence[Row]) -> PerfStats:
    """For one device. Each round reads the weights anew, so rounds count apart.

    The model is linear in the context, so the rounds between two rows' ends are
    evaluated once, at their mean context.
    """
    work, first = PerfStats(), 0
    for end in sorted({row.rounds for row in rows} - {0}):
        context, rounds = ExecutionContext(), end - first
        for row in rows:
            if row.rounds >= end:
                progress = (first + end - 1) / 2 * row.tokens / row.rounds
                context.add(
                    row.width, row.computed + progress + row.width, row.is_prefill
                )
        work.num_flops_per_gpu += round(rounds * model.get_num_flops(context))
        work.num_read_bytes_per_gpu += round(rounds * model.get_read_bytes(context))
        work.num_write_bytes_per_gpu += round(rounds * model.get_write_bytes(context))
        first = end
    return work
