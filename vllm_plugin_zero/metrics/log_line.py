"""The plugin's line beside vLLM's periodic one."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from vllm_plugin_zero.log import logger


class LogLine:
    """Covers all engines since the last line."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._limits: Counter[str] = Counter()
        self._fallbacks: Counter[str] = Counter()

    def record(self, counts: Mapping[str, Any]) -> None:
        self._totals.update({k: v for k, v in counts.items() if not isinstance(v, dict)})
        self._totals.update(counts.get("tokens", {}))
        self._limits.update(counts.get("burst_limits", {}))
        self._fallbacks.update(counts.get("fallbacks", {}))

    def log(self) -> None:
        totals = self._totals
        if tokens := totals["burst"] + totals["stock"]:
            parts = [f"Tokens from bursts: {totals['burst'] / tokens:.1%}"]
            if bursts := totals["bursts"]:
                waited = totals["host_wait_seconds"]
                parts += (
                    f"Mean burst: {totals['rounds'] / bursts:.1f} rounds",
                    f"Most often limited by: {self._limits.most_common(1)[0][0]}",
                    f"Device waiting: {waited / (waited + totals['device_seconds']):.1%}",
                )
            if self._fallbacks:
                parts.append(f"Most fallbacks: {self._fallbacks.most_common(1)[0][0]}")
            logger.info("vllm-plugin-zero: %s", ", ".join(parts))
        for counter in (totals, self._limits, self._fallbacks):
            counter.clear()
