"""A report, and the forms that it is printed and saved in."""

import copy
import json
import os
import textwrap
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import product
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from tabulate import tabulate

from vllm_plugin_zero.metrics.iteration import (
    HOST_WAIT,
    HOST_WAIT_IS_BOUND,
    Columns,
    Iteration,
)
from vllm_plugin_zero.metrics.timeline import trace_events

FORMAT_VERSION = 1
_WIDTH = 100
_SCALED_BY_DP = ("batch size", "e2e throughput(tokens/s)", "decoder throughput(tokens/s)")
_BOUND_NOTE = (
    ">= marks a lower bound: outside recorded bursts, waits count as device time."
)


class Report:
    def __init__(
        self,
        iterations: Sequence[Iteration],
        environment: dict[str, Any],
        extra_columns: Mapping[str, Any],
    ) -> None:
        # Copies, because the recorder goes on to drop the details of old iterations.
        self._recorded = [copy.copy(iteration) for iteration in iterations]
        self.environment = environment
        extra = {str(name): _plain(value) for name, value in extra_columns.items()}
        ours = {*iterations[0].columns, *environment, "datetime", "plugin version"}
        if taken := extra.keys() & ours:
            raise ValueError(f"mm_kwargs cannot replace the columns {sorted(taken)}")
        self.iterations = [iteration.columns | extra for iteration in iterations]
        for columns, name in product(self.iterations, _SCALED_BY_DP):
            if columns.get(name):
                columns[name] *= environment["dp"]
        self.average = {
            name: _mean([columns.get(name) for columns in self.iterations])
            for name in self.iterations[-1]
        }
        if self.average[HOST_WAIT_IS_BOUND]:  # One bound makes the mean a bound.
            self.average[HOST_WAIT_IS_BOUND] = 1
        self.requests = [request for it in iterations for request in it.requests]

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for `json.dump`."""
        return copy.deepcopy(
            {
                "format_version": FORMAT_VERSION,
                "first_iteration": self._recorded[0].index,
                "iterations": self.iterations,
                "average": self.average,
                "requests": self.requests,
                "request_percentiles": _percentiles(self.requests),
                "environment": self.environment,
            }
        )

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a timeline of host and device that ui.perfetto.dev opens."""
        trace = {"traceEvents": trace_events(self._recorded), "displayTimeUnit": "ms"}
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps(trace))

    def csv_row(self, latest: bool) -> Columns:
        columns = self.iterations[-1] if latest else self.average
        environment, sizes = self.environment, ("batch size", "input len", "output len")
        return {
            "datetime": datetime.now().isoformat(" ", "seconds"),
            "model": environment["model"],
            "weight dtype": environment["weight dtype"],
            **dict.fromkeys(sizes),  # Fixes their place. `columns` fills them in.
            "tp": environment["tp"],
            **columns,
            "zero_overhead": "on" if environment["zero_overhead"] else "off",
            "device": environment["device"],
            "plugin version": environment["versions"]["vllm-plugin-zero"],
        }

    def table(self, only_average: bool = False, latest: bool = False) -> str:
        numbered = {
            f"iter {iteration.index}": columns
            for iteration, columns in zip(self._recorded, self.iterations, strict=True)
        }
        requests = self.requests
        if latest:
            shown, requests = dict([numbered.popitem()]), self._recorded[-1].requests
        else:
            shown = ({} if only_average else numbered) | {"average": self.average}
        marked = {heading: _mark_bound(columns) for heading, columns in shown.items()}
        blocks = [textwrap.fill(self._title(), _WIDTH), _grid(marked)]
        if any(columns[HOST_WAIT_IS_BOUND] for columns in shown.values()):
            blocks.append(_BOUND_NOTE)
        if percentiles := _percentiles(requests):
            blocks.append(_grid(percentiles, corner=f"each of {len(requests)} requests"))
        return "\n\n".join(blocks)

    def __str__(self) -> str:
        return self.table()

    def _title(self) -> str:
        env = self.environment
        switch = "on" if env["zero_overhead"] else "off"
        title = (
            f"{env['model']} ({env['weight dtype']}, tp {env['tp']}, dp {env['dp']}) on "
            f"{env['device']}, VLLM_ZERO_OVERHEAD {switch}."
        )
        if peaks := env["peaks"]:
            title += (
                f" Peaks: {peaks['flops'] / 1e9:,.0f} GFLOP/s and "
                f"{peaks['bytes'] / 1e9:,.1f} GB/s ({peaks['source']})."
            )
        return title


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | None) else str(value)


def _mean(values: list[Any]) -> Any:
    known = [value for value in values if value is not None]
    if len(set(known)) > 1:
        return fmean(known)
    return known[0] if known else None


def _percentiles(requests: Sequence[Columns]) -> dict[str, Columns]:
    if not requests:
        return {}
    series = {
        name: [request[name] for request in requests if request.get(name) is not None]
        for name in requests[0]
        if name.startswith(("prefill", "decode"))
    }
    return {
        f"p{rank}": {
            name: float(np.percentile(values, rank)) if values else None
            for name, values in series.items()
        }
        for rank in (50, 90, 99)
    }


def _mark_bound(columns: Columns) -> Columns:
    """Fold the flag of a lower bound into the figure that it is about."""
    marked = dict(columns)
    if marked.pop(HOST_WAIT_IS_BOUND):
        marked[HOST_WAIT] = f">={_cell(marked[HOST_WAIT])}"
    return marked


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, Real) and value % 1:
        return f"{value:.3g}" if abs(float(value)) < 1 else f"{value:.2f}"
    return f"{value:.0f}" if isinstance(value, float) else str(value)


def _grid(table: Mapping[str, Columns], corner: str = "") -> str:
    """One line for each figure, and as many blocks as it takes to fit the width."""
    names = list({name: None for columns in table.values() for name in columns})
    labels = [name[: _WIDTH // 2] for name in (corner, *names)]
    blocks = [[labels]]
    for heading, figures in table.items():
        cells = [_cell(figures.get(name))[: _WIDTH // 2 - 2] for name in names]
        column = [heading, *cells]
        if max(map(len, _lay_out([*blocks[-1], column]).splitlines())) > _WIDTH:
            blocks.append([labels])
        blocks[-1].append(column)
    return "\n\n".join(map(_lay_out, blocks))


def _lay_out(columns: list[list[str]]) -> str:
    alignment = ["left", *["right"] * (len(columns) - 1)]
    rows = zip(*columns, strict=True)
    return tabulate(rows, tablefmt="plain", colalign=alignment, disable_numparse=True)
