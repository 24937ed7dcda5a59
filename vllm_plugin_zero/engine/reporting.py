"""Keeps vLLM's statistics right under bursts, and adds the plugin's own."""

from typing import Any

from vllm import envs
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.perf import PerfStats
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_plugin_zero.engine.messages import STATS_KEY, BurstOutput, StepPlan
from vllm_plugin_zero.engine.work import Row, step_work
from vllm_plugin_zero.executor.buffers import ACCEPTED, DRAFTED
from vllm_plugin_zero.log import logger


class StepReporter:
    """Gathers one step's figures, and then amends the statistics made for it."""

    def __init__(self, scheduler: Scheduler, blocker: str | None) -> None:
        self._scheduler = scheduler
        self._logged = {blocker}  # Start-up has already logged the blocker.
        self._counts: dict[str, Any] = {}
        self._speculation: SpecDecodingStats | None = None
        self._work: PerfStats | None = None

    def stock_step(self, output: ModelRunnerOutput, fallback: str | None) -> None:
        self._counts = {"tokens": {"stock": _tokens(output)}}
        if fallback is None:
            return
        self._counts["fallbacks"] = {fallback: 1}
        if fallback not in self._logged:
            self._logged.add(fallback)
            logger.info(
                "vllm-plugin-zero: a decode step was no burst (%s). Further ones are "
                "only counted, in vllm:zero_fallbacks_total.",
                fallback,
            )

    def burst(self, plan: StepPlan, output: BurstOutput, waited: float) -> None:
        """Call this before the requests have taken the burst's tokens."""
        scheduler = self._scheduler
        self._counts = {
            "bursts": 1,
            "tokens": {"burst": _tokens(output)},
            "burst_limits": {plan.limit: 1},
            "rounds": output.rounds_run,
            "device_seconds": output.timing.busy,
            "host_wait_seconds": waited,
        }
        if scheduler.collect_stats or scheduler.spec_decode_metrics_level != "none":
            self._observe_drafts(output)
        if scheduler.perf_metrics and scheduler.perf_metrics.is_enabled():
            rows = [
                Row(
                    name,
                    False,
                    request.num_tokens - 1,
                    plan.drafts + 1,
                    rounds,
                    len(tokens),
                )
                for name, rounds, tokens in zip(
                    output.req_ids, output.rounds, output.sampled_token_ids, strict=True
                )
                if (request := scheduler.requests.get(name)) is not None
            ]
            self._work = step_work(scheduler.perf_metrics, rows)

    def amend(self, stats: SchedulerStats | None) -> SchedulerStats | None:
        if stats is not None:
            stats.spec_decoding_stats = self._speculation or stats.spec_decoding_stats
            stats.perf_stats = self._work or stats.perf_stats
            # Only the Python front end knows to take the counts out again.
            if self._counts and not envs.VLLM_USE_RUST_FRONTEND:
                carried = stats.kv_connector_stats or {}
                stats.kv_connector_stats = carried | {STATS_KEY: self._counts}
        self._counts, self._speculation, self._work = {}, None, None
        return stats

    def _observe_drafts(self, output: BurstOutput) -> None:
        """One round at a time: vLLM asserts that none accepts more than K."""
        if output.log is None:
            return
        scheduler, counts = self._scheduler, output.log[..., [ACCEPTED, DRAFTED]].tolist()
        detailed = scheduler.spec_decode_metrics_level == "detailed"
        for request_id, rounds in zip(output.req_ids, counts, strict=True):
            if (request := scheduler.requests.get(request_id)) is None:
                continue
            for accepted, drafted in rounds:
                if not drafted:
                    continue
                self._speculation = scheduler.make_spec_decoding_stats(
                    self._speculation, drafted, accepted, drafted
                )
                if request.spec_decode_metrics is not None:
                    request.spec_decode_metrics.observe(
                        drafted, accepted, drafted, detailed
                    )


def _tokens(output: ModelRunnerOutput) -> int:
    return sum(map(len, output.sampled_token_ids or ()))
