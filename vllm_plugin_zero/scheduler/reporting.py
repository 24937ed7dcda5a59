"""Keeps vLLM's statistics right under bursts, and adds the plugin's own."""

import math
import time
from collections import defaultdict

import numpy as np
from vllm import envs
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.perf import PerfStats
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from vllm_plugin_zero.engine.messages import STATS_KEY, BurstOutput, StepPlan, get_plan
from vllm_plugin_zero.engine.work import Row, step_work
from vllm_plugin_zero.executor.buffers import ACCEPTED, DRAFTED
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.scheduler.discarded import StopStrings, past_the_end
from vllm_plugin_zero.scheduler.log_line import LogLine
from vllm_plugin_zero.scheduler.totals import Counts, Reader

# A GPU prefills about this many tokens in the time of a round.
_TOKENS_IN_A_ROUND = 256
# The share of waiting covers about this much decoding.
_WINDOW_SECONDS = 5.0
# Updating the series after every step would slow a small model down.
_EXPORT_SECONDS = 0.25


class StepReporter:
    """Counts each step, and then amends the statistics made for it."""

    def __init__(self, scheduler: Scheduler, blocker: str | None) -> None:
        self._scheduler = scheduler
        self._logged = {blocker}  # Start-up has already logged the blocker.
        self._totals = totals = defaultdict[str, float](int)
        # Drafted, accepted and verified tokens of the passes that vLLM does not see.
        self._verifications: list[tuple[int, int, int]] = []
        self._work: PerfStats | None = None
        self._replaces_work = False
        # The device's work since the last burst, in rounds. Infinite if the engine has
        # had no running request meanwhile, so that such a pause counts as no wait.
        self._stock_rounds = math.inf
        self._recent_wait = self._recent_seconds = 0.0
        self._stops, self._line = StopStrings(scheduler.vllm_config), None
        self._unexported, self._next_export = Reader(totals), 0.0
        # Only the Python front end knows to take the counts out of vLLM's statistics.
        self._exports = not envs.VLLM_USE_RUST_FRONTEND
        if scheduler.collect_stats:
            engine = scheduler.parallel_config.data_parallel_index
            self._line = LogLine(Reader(totals), envs.VLLM_LOG_STATS_INTERVAL, engine)
            if not self._exports:
                logger.info(
                    "vllm-plugin-zero: the Rust frontend's /metrics cannot carry the "
                    "vllm:zero_* series. This engine's periodic line has their figures."
                )

    def close(self) -> None:
        if self._line is not None:
            self._line.close()

    def request_ended(self, request: Request) -> None:
        if self._line is not None:
            self._totals["discarded_tokens"] += self._stops.tokens_past(request)

    def observe(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        """Call this before the step is settled."""
        plan, bursts = get_plan(step), isinstance(output, BurstOutput)
        running = self._scheduler.requests
        if not step.num_scheduled_tokens.keys() <= running.keys():
            self._totals["discarded_tokens"] += past_the_end(output, running)
        has_stock_step = plan.leaders or (step.num_scheduled_tokens and not bursts)
        if bursts:
            if output.log is not None:
                self._observe_drafts(step, output, output.log)
            # A burst that was queued past every request's end is empty.
            if tokens := sum(output.gained):
                self._burst(plan, output, tokens)
                self._totals["steps:burst"] += not has_stock_step
            self._stock_rounds = 0
        if has_stock_step:
            declined = "declined by worker" if plan.replaces_step else None
            self._stock_step(step, output, plan.fallback or declined)

    def amend(self, stats: SchedulerStats | None) -> SchedulerStats | None:
        if stats is not None:
            for counts in self._verifications:
                stats.spec_decoding_stats = self._scheduler.make_spec_decoding_stats(
                    stats.spec_decoding_stats, *counts
                )
            if (work := self._work) is not None:
                if stats.perf_stats is not None and not self._replaces_work:
                    work.num_flops_per_gpu += stats.perf_stats.num_flops_per_gpu
                    work.num_read_bytes_per_gpu += stats.perf_stats.num_read_bytes_per_gpu
                    work.num_write_bytes_per_gpu += (
                        stats.perf_stats.num_write_bytes_per_gpu
                    )
                stats.perf_stats = work
            if self._exports:
                self._export(stats)
        self._verifications, self._work = [], None
        return stats

    def _export(self, stats: SchedulerStats) -> None:
        now, scheduler = time.monotonic(), self._scheduler
        if now < self._next_export and (scheduler.running or scheduler.waiting):
            return
        self._next_export = now + _EXPORT_SECONDS
        if counts := self._unexported.news():
            if "bursts" in counts:
                counts["host_wait_ratio"] = self._recent_share_of_waiting(counts)
            carried = stats.kv_connector_stats or {}
            stats.kv_connector_stats = carried | {STATS_KEY: counts}

    def _recent_share_of_waiting(self, counts: Counts) -> float:
        waited = counts.get("host_wait_seconds", 0)
        seconds = waited + counts.get("device_seconds", 0)
        kept = _WINDOW_SECONDS / (_WINDOW_SECONDS + seconds)
        self._recent_wait = self._recent_wait * kept + waited
        self._recent_seconds = self._recent_seconds * kept + seconds
        return self._recent_wait / (self._recent_seconds or 1)

    def _stock_step(
        self, step: SchedulerOutput, output: ModelRunnerOutput, fallback: str | None
    ) -> None:
        tokens = sum(map(len, output.sampled_token_ids or ()))
        tokens -= sum(getattr(output, "gained", ()))
        self._totals["tokens:stock"] += tokens
        self._totals["steps:stock"] += 1
        rounds = max(step.total_num_scheduled_tokens / _TOKENS_IN_A_ROUND, 1)
        self._stock_rounds += rounds if step.scheduled_cached_reqs.req_ids else math.inf
        if fallback is None:
            return
        self._totals[f"fallbacks:{fallback}"] += 1
        if fallback not in self._logged:
            self._logged.add(fallback)
            logger.info(
                "vllm-plugin-zero: a decode step was no burst (%s). Further ones are "
                "only counted, in vllm:zero_fallbacks_total.",
                fallback,
            )

    def _burst(self, plan: StepPlan, output: BurstOutput, tokens: int) -> None:
        scheduler, timing = self._scheduler, output.timing
        explained = self._stock_rounds * timing.busy / output.rounds_run
        totals = self._totals
        totals["bursts"] += 1
        totals["rounds"] += output.rounds_run
        totals["tokens:burst"] += tokens
        totals["device_seconds"] += timing.busy
        if timing.waited > explained:
            totals["host_wait_seconds"] += timing.waited - explained
        totals[f"burst_limits:{plan.limit}"] += 1
        if scheduler.perf_metrics and scheduler.perf_metrics.is_enabled():
            rows = [
                Row(name, False, request.num_tokens - 1, plan.drafts + 1, rounds, gained)
                for name, rounds, gained in zip(
                    output.members, output.rounds, output.gained, strict=True
                )
                if (request := scheduler.requests.get(name)) is not None
            ]
            self._work = step_work(scheduler.perf_metrics, rows)
            self._replaces_work = plan.replaces_step

    def _observe_drafts(
        self, step: SchedulerOutput, output: BurstOutput, log: np.ndarray
    ) -> None:
        """One pass at a time: vLLM asserts that none accepts more than K."""
        scheduler, level = self._scheduler, self._scheduler.spec_decode_metrics_level
        if not scheduler.collect_stats and level == "none":
            return
        counts = log[..., [DRAFTED, ACCEPTED, DRAFTED]].tolist()
        places = {name: index for index, name in enumerate(output.req_ids)}
        for name, gained, passes in zip(
            output.members, output.gained, counts, strict=True
        ):
            if (request := scheduler.requests.get(name)) is None:
                continue
            if get_plan(step).leaders and name in step.scheduled_spec_decode_tokens:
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
                if request.spec_decode_metrics is not None:
                    request.spec_decode_metrics.observe(
                        drafted, accepted, verified, level == "detailed"
                    )
