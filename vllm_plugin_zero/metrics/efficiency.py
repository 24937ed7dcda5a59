"""Keeps HFU and IO efficiency within 100% when a run beats a measured peak."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm_plugin_zero.metrics.iteration import Columns

# Each peak, and how the names of the columns that are a share of it end.
_SHARES = {"flops": " HFU(%)", "bytes": " IO efficiency(%)"}
_RAISED = ", raised to the best of this run"


def beaten(rows: Sequence[Columns]) -> bool:
    cells = (cell for peak in _SHARES for cell in _cells(rows, peak))
    return any(row[name] > 100 for row, name in cells)


def restate(
    rows: Sequence[Columns], old: Mapping[str, Any], measured: Mapping[str, Any]
) -> dict[str, Any]:
    """Turn shares of the `old` peaks into shares of new ones, and return those.

    A new peak is the `measured` one, or the best rate in `rows` if that is higher.
    The latter is not cached: a model that fits the processor's caches reads faster
    than memory allows, and would lower every other model's figures.
    """
    new = dict(measured)
    for peak in _SHARES:
        cells = _cells(rows, peak)
        # Both in percent of the old peak.
        best = max((row[name] for row, name in cells), default=0)
        ceiling = measured[peak] / old[peak] * 100
        if best > ceiling:
            ceiling, new[peak] = best, old[peak] * best / 100
            new["source"] = new["source"].removesuffix(_RAISED) + _RAISED
        for row, name in cells:
            row[name] = row[name] / ceiling * 100
    return new


def _cells(rows: Sequence[Columns], peak: str) -> list[tuple[Columns, str]]:
    return [
        (row, name)
        for row in rows
        for name, value in row.items()
        if name.endswith(_SHARES[peak]) and value is not None
    ]
