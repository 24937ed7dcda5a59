"""The plugin's series in `/metrics`, fed by the scheduler."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter, Gauge

_COUNTERS = {
    "bursts": "Bursts run.",
    "rounds": "Decode rounds run in bursts.",
    "device_seconds": "Time that the device spent on bursts.",
    "host_wait_seconds": "Time that the device waited for the host between bursts.",
    "discarded_tokens": "Tokens computed past a stop string or a request's end.",
}
_LABELLED = {
    "steps": ("kind", "Steps of the host: a burst alone, or with a stock step."),
    "fallbacks": ("reason", "Steps that only decoded, and needed a stock step."),
    "tokens": ("source", "Generated tokens, from bursts and from stock steps."),
    "burst_limits": ("limit", "Bursts, by what kept them from being longer."),
}


class ZeroMetrics:
    def __init__(self, model_name: str, engines: list[int]) -> None:
        labels = ["model_name", "engine"]
        self._model_name = model_name
        self._counters = {
            name: Counter(f"vllm:zero_{name}", text, labels)
            for name, text in _COUNTERS.items()
        }
        self._labelled = {
            name: Counter(f"vllm:zero_{name}", text, [*labels, label])
            for name, (label, text) in _LABELLED.items()
        }
        self._wait_share = Gauge(
            "vllm:zero_host_wait_ratio",
            "Share of recent decoding in which the device waited for the host.",
            labels,
            multiprocess_mode="mostrecent",
        )
        for engine in engines:
            for counter in self._counters.values():
                counter.labels(model_name, engine)

    def record(self, engine: int, counts: Mapping[str, Any]) -> None:
        labels = self._model_name, engine
        for name, counter in self._labelled.items():
            for label, count in counts.get(name, {}).items():
                counter.labels(*labels, label).inc(count)
        for name, counter in self._counters.items():
            if count := counts.get(name):
                counter.labels(*labels).inc(count)
        if "host_wait_ratio" in counts:
            self._wait_share.labels(*labels).set(counts["host_wait_ratio"])
