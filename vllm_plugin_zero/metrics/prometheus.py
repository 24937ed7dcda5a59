"""The plugin's series in `/metrics`, fed by the scheduler.

`SchedulerStats` has no field for a plugin, so the counts ride in its free-form
connector dictionary and are taken out here, before any logger sees them. A stat
logger plugin would switch statistics on against `--disable-log-stats`.
"""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge
from vllm.v1.metrics.loggers import StatLoggerManager

from vllm_plugin_zero.engine.messages import STATS_KEY
from vllm_plugin_zero.engine.setup import has_our_scheduler
from vllm_plugin_zero.hijack import Original, patches

_GAUGE = "host_wait_ratio"
_COUNTERS = {
    "bursts": "Bursts run.",
    "rounds": "Decode rounds run in bursts.",
    "request_rounds": "Those rounds, counted for each request that took part.",
    "device_seconds": "Time that the device spent on bursts.",
    "host_wait_seconds": "Time that the device waited for the host between bursts.",
    "discarded_tokens": "Generated tokens that the engine dropped, as past a stop.",
    "proposed": "Draft tokens that rounds verified, without filler.",
    "accepted": "Those of the proposed tokens that were accepted.",
}
_LABELLED = {
    "steps": ("kind", "Steps of the host: a burst alone, or with a stock step."),
    "fallbacks": ("reason", "Steps that only decoded, and needed a stock step."),
    "tokens": ("source", "Generated tokens, from bursts and from stock steps."),
    "step_kinds": ("kind", "Prefill steps, and the steps in rounds by kind."),
    "burst_limits": ("limit", "Bursts, by what kept them from being longer."),
}


class ZeroMetrics:
    def __init__(self, model_name: str, engines: list[int]) -> None:
        labels = ["model_name", "engine"]
        self._model_name = model_name
        self._series: dict[str, Any] = {
            name: Counter(f"vllm:zero_{name}", text, labels)
            for name, text in _COUNTERS.items()
        } | {
            name: Counter(f"vllm:zero_{name}", text, [*labels, label])
            for name, (label, text) in _LABELLED.items()
        }
        self._series[_GAUGE] = Gauge(
            f"vllm:zero_{_GAUGE}",
            "Share of recent decoding in which the device waited for the host.",
            labels,
            multiprocess_mode="mostrecent",
        )
        for engine in engines:
            self.record(engine, dict.fromkeys(_COUNTERS, 0))

    def record(self, engine: int, counts: Mapping[str, float]) -> None:
        for key, count in counts.items():
            name, *label = key.split(":", 1)
            series = self._series[name].labels(self._model_name, engine, *label)
            (series.set if name == _GAUGE else series.inc)(count)


@patches(StatLoggerManager, "__init__")
def _init(
    original: Original, self: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, vllm_config, *args, **kwargs)
    if has_our_scheduler(vllm_config):
        name = vllm_config.model_config.served_model_name
        self.zero_metrics = ZeroMetrics(name, self.engine_indexes)


@patches(StatLoggerManager, "record")
def _record(
    original: Original, self: Any, scheduler_stats: Any, *args: Any, **kwargs: Any
) -> None:
    carried = scheduler_stats and scheduler_stats.kv_connector_stats
    if carried and STATS_KEY in carried:
        counts = carried.pop(STATS_KEY)
        self.zero_metrics.record(kwargs.get("engine_idx") or 0, counts)
        scheduler_stats.kv_connector_stats = carried or None
    original(self, scheduler_stats, *args, **kwargs)
