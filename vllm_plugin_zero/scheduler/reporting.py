"""Adds up the steps' records, for the log line and Prometheus."""

import time
import weakref
from collections import Counter
from collections.abc import Callable

from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.metrics.stats import SchedulerStats

from vllm_plugin_zero.engine.messages import STATS_KEY, StepPlan
from vllm_plugin_zero.engine.record import Counts, StepRecord
from vllm_plugin_zero.log import logger
from vllm_plugin_zero.scheduler.log_line import Reader, start_printing

# The share of waiting covers about this much decoding.
_WINDOW_SECONDS = 5.0
# Updating the series after every step would slow a small model down.
_EXPORT_SECONDS = 0.25


class StepReporter:
    def __init__(self, config: VllmConfig, blocker: str | None, logs: bool) -> None:
        self._totals: Counter[str] = Counter()
        self._logged = {None, blocker}  # Start-up has already logged the blocker.
        self._recent_wait = self._recent_seconds = 0.0
        self._unexported, self._next_export = Reader(self._totals), 0.0
        # Only the Python front end knows to take the counts out of vLLM's statistics.
        self._exports = not envs.VLLM_USE_RUST_FRONTEND
        self.close: Callable[[], object] = lambda: None
        if logs:
            engine = config.parallel_config.data_parallel_index
            interval = envs.VLLM_LOG_STATS_INTERVAL
            stop = start_printing(Reader(self._totals), interval, engine)
            self.close = weakref.finalize(self, stop)
            if not self._exports:
                logger.info(
                    "vllm-plugin-zero: the Rust frontend's /metrics cannot carry the "
                    "vllm:zero_* series. This engine's periodic line has their figures."
                )

    def count(self, plan: StepPlan, record: StepRecord, made: int, sent: int) -> None:
        """`made` are the step's tokens, and `sent` those that a request was given."""
        counts = record.counts | {"discarded_tokens": made - sent}
        if from_rounds := counts.get("tokens:burst", 0):
            counts[f"burst_limits:{plan.limit}"] = 1
        if record.stock:
            counts["tokens:stock"] = made - from_rounds
        if plan.fallback not in self._logged:
            self._logged.add(plan.fallback)
            logger.info(
                "vllm-plugin-zero: a decode step was no burst (%s). Further ones are "
                "only counted, in vllm:zero_fallbacks_total.",
                plan.fallback,
            )
        self._totals.update(counts)

    def export(self, stats: SchedulerStats, is_busy: bool) -> None:
        now = time.monotonic()
        if not self._exports or (is_busy and now < self._next_export):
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
