"""Puts a stage's results beside what is wanted of them."""

from collections.abc import Iterator, Mapping
from typing import Any


def model_error(modelled: float, measured: float) -> str:
    return f"the model of an H100 is off by {modelled / measured - 1:+.0%}"


def summarise(
    stage: str, document: dict[str, Any], modelled_ms: Mapping[str, float]
) -> Iterator[str]:
    rows = {(row["workload"], row["mode"]): row for row in document["results"]}
    for workload in dict.fromkeys(workload for workload, _ in rows):
        on, control = rows[workload, "on"], rows[workload, "control"]
        stock = min(
            (rows[workload, mode] for mode in ("off", "deep queue")),
            key=lambda row: row["ms_per_token"],
        )
        wanted = 0.99
        if "8B" not in stage:
            plain = {"batch 1": 1.2, "batch 64": 1.5}.get(workload, wanted)
            wanted = 1.5 if "+" in stage else plain
        ratio, counters = stock["ms_per_token"] / on["ms_per_token"], on["counters"]
        idle = "no bursts"
        if counters.get("bursts"):
            waited = counters["idle_microseconds"]
            idle = f"idle {waited / (waited + counters['busy_microseconds']):.1%}"
        if workload in modelled_ms:
            idle += f"; {model_error(modelled_ms[workload], on['ms_per_token'])}"
        yield (
            f"{workload:<10} {stock['mode']:>10} {stock['ms_per_token']:7.3f} ms, "
            f"on {on['ms_per_token']:7.3f} ms: {ratio:5.2f}x "
            f"({'met' if ratio >= wanted else 'MISSED'} {wanted}), "
            f"control {control['speedup']:.2f}x, {idle}"
        )
    # Unlike the first engine, both of these found the compile cache warm.
    off, on = document["modes"]["deep queue"], document["modes"]["on"]
    memory = "device_bytes" if "device_bytes" in on else "resident_bytes"
    yield (
        f"{on['device']}: {(on[memory] - off[memory]) / 1e6:+.0f} MB, "
        f"{on['start_up_seconds'] - off['start_up_seconds']:+.1f} s of start-up"
    )
