"""The chart of `vllm-zero bench`."""

from matplotlib.figure import Figure

from vllm_plugin_zero.cli.harness import MEANINGS, Comparison

_GROUP_WIDTH = 0.84  # Of one workload's bars; workloads are 1 apart.


def draw(comparison: Comparison, title: str) -> Figure:
    """A group of bars for each workload, with one speed-up for each mode."""
    results, workloads = comparison.results(), list(comparison.runs)
    modes = list(dict.fromkeys(row["mode"] for row in results))
    # Wide enough for each bar to hold its label.
    figure = Figure(figsize=(max(7, 1 + 0.8 * len(results)), 4.5), layout="constrained")
    axes, width = figure.subplots(), _GROUP_WIDTH / len(modes)
    for index, mode in enumerate(modes):
        rows = [row for row in results if row["mode"] == mode]
        offset = (index - (len(modes) - 1) / 2) * width
        places = [place + offset for place in range(len(rows))]
        speedups = [row["speedup"] for row in rows]
        bars = axes.bar(places, speedups, 0.94 * width, label=f"{mode}: {MEANINGS[mode]}")
        axes.bar_label(bars, fmt="%.2fx", padding=2)
        # Off centre, so that a range does not strike through its bar's label.
        whiskers = axes.vlines(
            [place + 0.42 * width for place in places],
            [row["speedup_range"][0] for row in rows],
            [row["speedup_range"][1] for row in rows],
            color="black",
        )
    whiskers.set_label("range of the runs")
    axes.set_xticks(range(len(workloads)), [w.replace(", ", "\n") for w in workloads])
    axes.set_title(title, parse_math=False)
    axes.set_ylabel("decode speed against the switch off")
    axes.margins(y=0.1)
    handles = [*axes.containers, whiskers]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    return figure
