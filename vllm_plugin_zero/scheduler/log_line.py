"""The engine's periodic line. A frontend may be one of several, or not be Python."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from vllm_plugin_zero.engine.record import Counts, labelled
from vllm_plugin_zero.log import logger


class Reader:
    """Takes what is new in the totals. Safe on another thread than the counting one."""

    def __init__(self, totals: Counter[str]) -> None:
        self._totals, self._seen = totals, Counts()

    def news(self) -> Counts:
        before, self._seen = self._seen, dict(self._totals)
        gains = ((name, n - before.get(name, 0)) for name, n in self._seen.items())
        return {name: gain for name, gain in gains if gain}


def start_printing(reader: Reader, seconds: float, engine: int) -> Callable[[], None]:
    """Returns what stops it. A thread prints, so that a pause delays no line."""
    ended = threading.Event()

    def run() -> None:
        while not ended.wait(seconds):
            print_line(reader, engine)

    threading.Thread(target=run, name="zero-log", daemon=True).start()
    return ended.set


def print_line(reader: Reader, engine: int) -> None:
    if line := ", ".join(_figures(defaultdict(float, reader.news()))):
        logger.info("vllm-plugin-zero: Engine %03d: %s", engine, line)


def _figures(counts: Counts) -> Iterator[str]:
    if tokens := counts["tokens:burst"] + counts["tokens:stock"]:
        yield f"Tokens from bursts: {counts['tokens:burst'] / tokens:.1%}"
    if limit := _commonest(counts, "burst_limits"):
        waited = counts["host_wait_seconds"]
        yield f"Mean burst: {counts['rounds'] / max(counts['bursts'], 1):.1f} rounds"
        if passes := counts["request_rounds"]:
            yield f"Tokens in a pass: {counts['tokens:burst'] / passes:.2f}"
        yield f"Most often limited by: {limit}"
        share = waited and waited / (waited + counts["device_seconds"])
        yield f"Device waiting: {share:.1%} ({waited:.2f} s)"
    if steps := counts["steps:burst"] + counts["steps:stock"]:
        passes = counts["rounds"] + counts["steps:stock"]
        yield f"Rounds for each host step: {passes / steps:.1f}"
    if tokens or counts["discarded_tokens"]:
        yield f"Tokens thrown away: {counts['discarded_tokens']:.0f}"
    if reason := _commonest(counts, "fallbacks"):
        yield f"Most fallbacks: {reason}"


def _commonest(counts: Counts, name: str) -> str:
    by_label = labelled(counts, name)
    return max(by_label, key=by_label.__getitem__, default="")
