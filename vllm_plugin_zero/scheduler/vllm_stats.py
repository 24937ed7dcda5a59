"""Keeps vLLM's own counts of drafts and FLOPs right, although it sees no rounds."""

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput

from vllm_plugin_zero.engine.messages import get_plan
from vllm_plugin_zero.engine.record import Rounds
from vllm_plugin_zero.engine.work import burst_rows, step_work
from vllm_plugin_zero.executor.buffers import ACCEPTED, DRAFTED


class UnseenWork:
    """One step's rounds. Make this before the step is settled."""

    def __init__(
        self,
        scheduler: Scheduler,
        step: SchedulerOutput,
        output: ModelRunnerOutput,
        rounds: Rounds,
    ) -> None:
        self._scheduler, self._plan, self._work = scheduler, get_plan(step), None
        # Drafted, accepted and verified tokens, for each pass.
        self._verifications: list[tuple[int, int, int]] = []
        if scheduler.collect_stats or scheduler.spec_decode_metrics_level != "none":
            self._observe_drafts(step, output, rounds)
        if (model := scheduler.perf_metrics) and model.is_enabled():
            present = filter(None, map(scheduler.requests.get, rounds.members))
            computed = {request.request_id: request.num_tokens - 1 for request in present}
            self._work = step_work(model, burst_rows(rounds, computed))

    def add_to(self, stats: SchedulerStats) -> None:
        for counts in self._verifications:
            stats.spec_decoding_stats = self._scheduler.make_spec_decoding_stats(
                stats.spec_decoding_stats, *counts
            )
        if (work := self._work) is not None:
            if (stock := stats.perf_stats) is not None and self._plan.leaders:
                work.num_flops_per_gpu += stock.num_flops_per_gpu
                work.num_read_bytes_per_gpu += stock.num_read_bytes_per_gpu
                work.num_write_bytes_per_gpu += stock.num_write_bytes_per_gpu
            stats.perf_stats = work

    def _observe_drafts(
        self, step: SchedulerOutput, output: ModelRunnerOutput, rounds: Rounds
    ) -> None:
        """One pass at a time: vLLM asserts that none accepts more than K."""
        # vLLM has no counters for the drafts that rounds make by themselves.
        if rounds.log is None or not self._scheduler.num_spec_tokens:
            return
        detailed = self._scheduler.spec_decode_metrics_level == "detailed"
        counts = rounds.log[..., [DRAFTED, ACCEPTED, DRAFTED]].tolist()
        places = {name: index for index, name in enumerate(output.req_ids)}
        for name, gained, passes in zip(
            rounds.members, rounds.gained, counts, strict=True
        ):
            if (request := self._scheduler.requests.get(name)) is None:
                continue
            if self._plan.leaders and name in step.scheduled_spec_decode_tokens:
                at = places[name]
                stock_pass = (
                    output.num_drafted_tokens_per_req[at],
                    len(output.sampled_token_ids[at]) - gained - 1,
                    output.num_verified_tokens_per_req[at],
                )
                passes.append(stock_pass)
            for drafted, accepted, verified in passes:
                if not drafted:
                    continue
                self._verifications.append((drafted, accepted, verified))
                if (metrics := request.spec_decode_metrics) is not None:
                    metrics.observe(drafted, accepted, verified, detailed)
