"""Iterations as events of the Trace Event Format."""

from collections.abc import Sequence
from typing import Any

from vllm_plugin_zero.metrics.iteration import Iteration

_CALLS, _HOST, _DEVICE = 1, 2, 3


def trace_events(iterations: Sequence[Iteration]) -> list[dict[str, Any]]:
    origin = iterations[0].call.started
    tracks = {_CALLS: "calls", _HOST: "host", _DEVICE: "device"}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": name}}
        for track, name in tracks.items()
    ]

    def add(track: int, name: str, start: float, seconds: float, **args: Any) -> None:
        span = {"ts": (start - origin) * 1e6, "dur": seconds * 1e6}
        events.append(
            {"ph": "X", "name": name, "pid": 1, "tid": track, "args": args} | span
        )

    for iteration in iterations:
        start, end, _ = iteration.call
        add(_CALLS, f"iteration {iteration.index}", start, end - start)
        for step in iteration.steps:
            name = "prefill" if step.is_prefill else "decode"
            facts = {
                "requests": len(step.rows),
                "rounds": step.rounds,
                "tokens": sum(row.tokens for row in step.rows),
            }
            add(_HOST, f"launch {name}", step.launched, step.launch_seconds, **facts)
            if step.device_start is not None and step.device_seconds is not None:
                add(_DEVICE, name, step.device_start, step.device_seconds, **facts)
    return events
