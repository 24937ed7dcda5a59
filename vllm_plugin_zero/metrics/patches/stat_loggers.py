"""Carries the scheduler's counts to `/metrics`.

`SchedulerStats` has no field for a plugin, so the counts ride in its free-form
connector dictionary and are taken out here, before any logger sees them. A stat
logger plugin would switch statistics on against `--disable-log-stats`.
"""

from collections.abc import Callable
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerManager

from vllm_plugin_zero.engine.messages import STATS_KEY
from vllm_plugin_zero.engine.setup import has_our_scheduler
from vllm_plugin_zero.hijack import apply_hijack
from vllm_plugin_zero.metrics.prometheus import ZeroMetrics


def apply() -> None:
    for name, wrapper, reason in (
        ("__init__", _init, "register our series after vLLM has cleared its own"),
        ("record", _record, "take our counts out of the scheduler's statistics"),
    ):
        apply_hijack(StatLoggerManager, name, wrapper, mode="wrap", reason=reason)


def _init(
    original: Callable[..., None],
    self: StatLoggerManager,
    vllm_config: VllmConfig,
    *args: Any,
    **kwargs: Any,
) -> None:
    original(self, vllm_config, *args, **kwargs)
    if has_our_scheduler(vllm_config):
        name = vllm_config.model_config.served_model_name
        self.zero_metrics = ZeroMetrics(name, self.engine_indexes)


def _record(
    original: Callable[..., None],
    self: StatLoggerManager,
    scheduler_stats: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    carried = scheduler_stats and scheduler_stats.kv_connector_stats
    if carried and STATS_KEY in carried:
        counts = carried.pop(STATS_KEY)
        self.zero_metrics.record(kwargs.get("engine_idx") or 0, counts)
        scheduler_stats.kv_connector_stats = carried or None
    original(self, scheduler_stats, *args, **kwargs)
