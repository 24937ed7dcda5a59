"""The FLOPs and bytes of a step or a burst, by vLLM's analytic model."""

from collections.abc import Sequence

from vllm.v1.metrics.perf import ExecutionContext, ModelMetrics, PerfStats

from vllm_plugin_zero.metrics.steps import Row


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
