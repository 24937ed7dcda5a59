"""The engine's periodic line. A frontend may be one of several, or not be Python."""

import threading
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

from vllm_plugin_zero.log import logger


class LogLine:
    """A thread sums and prints, so that a step only hands its counts over."""

    def __init__(self, seconds: float, engine: int) -> None:
        self._steps: deque[Mapping[str, Any]] = deque()
        self.record, ended = self._steps.append, threading.Event()
        self.close = weakref.finalize(self, ended.set)
        arguments = self._steps, ended, seconds, engine
        threading.Thread(
            target=_print, args=arguments, name="zero-log", daemon=True
        ).start()


def _print(
    steps: deque[Mapping[str, Any]], ended: threading.Event, seconds: float, engine: int
) -> None:
    while not ended.wait(seconds):
        if line := summarise([steps.popleft() for _ in range(len(steps))]):
            logger.info("vllm-plugin-zero: Engine %03d: %s", engine, line)


def summarise(steps: list[Mapping[str, Any]]) -> str:
    sums: dict[str, Any] = defaultdict(int)
    labelled: dict[str, Counter[str]] = defaultdict(Counter)
    for counts in steps:
        for name, count in counts.items():
            if isinstance(count, dict):
                labelled[name].update(count)
            else:
                sums[name] += count
    return ", ".join(_figures(sums, labelled))


def _figures(sums: dict[str, Any], labelled: dict[str, Counter[str]]) -> Iterator[str]:
    if tokens := labelled["tokens"].total():
        yield f"Tokens from bursts: {labelled['tokens']['burst'] / tokens:.1%}"
        if bursts := sums["bursts"]:
            waited = sums["host_wait_seconds"]
            yield f"Mean burst: {sums['rounds'] / bursts:.1f} rounds"
            [(limit, _)] = labelled["burst_limits"].most_common(1)
            yield f"Most often limited by: {limit}"
            share = waited / (waited + sums["device_seconds"])
            yield f"Device waiting: {share:.1%} ({waited:.2f} s)"
        passes = sums["rounds"] + labelled["steps"]["stock"]
        yield f"Rounds for each host step: {passes / labelled['steps'].total():.1f}"
    if tokens or sums["discarded_tokens"]:
        yield f"Tokens thrown away: {sums['discarded_tokens']}"
    if labelled["fallbacks"]:
        yield f"Most fallbacks: {labelled['fallbacks'].most_common(1)[0][0]}"
