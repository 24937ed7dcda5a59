"""Adds up the steps' records, for the log line and Prometheus."""

import time
from collections import Counter

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput

from vllm_plugin_zero.engine.messages import STATS_KEY, get_plan, get_record
from vllm_plugin_zero.engine.record import Counts
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.scheduler.log_line import LogLine, Reader

# The share of waiting covers about this much decoding.
_WINDOW_SECONDS = 5.0
# Updating the series after every step would slow a small model down.
_EXPORT_SECONDS = 0.25


class StepReporter:
    def __init__(self, config: VllmConfig, blocker: str | None, logs: bool) -> None:
        self._totals: Counter[str] = Counter()
        self._logged = {None, blocker}  # Start-up has already logged the blocker.
        # The latest step's tokens, less those that the scheduler has given a request.
        self.undelivered = 0
        self._recent_wait = self._recent_seconds = 0.0
        self._unexported, self._next_export = Reader(self._totals), 0.0
        # Only the Python front end knows to take the counts out of vLLM's statistics.
        self._exports, self._line = not envs.VLLM_USE_RUST_FRONTEND, None
        if logs:
            engine = config.parallel_config.data_parallel_index
            interval = envs.VLLM_LOG_STATS_INTERVAL
            self._line = LogLine(Reader(self._totals), interval, engine)
            if not self._exports:
                logger.info(
                    "vllm-plugin-zero: the Rust frontend's /metrics cannot carry the "
                    "vllm:zero_* series. This engine's periodic line has their figures."
                )

    def close(self) -> None:
        if self._line is not None:
            self._line.close()

    def observe(self, step: SchedulerOutput, output: ModelRunnerOutput) -> None:
        record = get_record(output)
        counts = record.counts.copy()
        from_rounds = counts.get("tokens:burst", 0)
        self.undelivered = sum(map(len, output.sampled_token_ids or ()))
        if from_rounds:
            counts[f"burst_limits:{get_plan(step).limit}"] = 1
        if record.stock:
            counts["tokens:stock"] = self.undelivered - from_rounds
            self._log_once(get_plan(step).fallback)
        self._totals.update(counts)

    def conclude(self, stats: SchedulerStats | None, is_busy: bool) -> None:
        """Call this once the scheduler has handed out the step's tokens."""
        self._totals["discarded_tokens"] += self.undelivered
        self.undelivered, now = 0, time.monotonic()
        if stats is None or not self._exports or (is_busy and now < self._next_export):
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

    def _log_once(self, fallback: str | None) -> None:
        if fallback not in self._logged:
            self._logged.add(fallback)
            logger.info(
                "vllm-plugin-zero: a decode step was no burst (%s). Further ones are "
                "only counted, in vllm:zero_fallbacks_total.",
                fallback,
            )
