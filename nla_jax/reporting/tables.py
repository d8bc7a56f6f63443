"""Metrics as tables of strings, for the terminal and for HTML pages."""

import math
from collections.abc import Sequence

from nla_jax.reporting.plots import Chart, Panel

Table = list[list[str]]  # the first line is a header, as is any whose first cell starts with %


def format_percent(value: float | None, interval: Sequence[float] | None = None) -> str:
    if value is None or math.isnan(value):
        return "missing"
    if not interval or math.isnan(interval[0]):
        return f"{100 * value:.1f}"
    return f"{100 * value:.1f} ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


def build_chart_table(chart: Chart) -> Table:
    """Tabulate a chart in percent. Untitled panels with one x value become columns."""
    tables = [_build_panel_table(panel, chart.x_label) for panel in chart.panels]
    if all(not panel.title and len(panel.x_values) == 1 for panel in chart.panels):
        return [[lines[0][0], *(line[1] for line in lines)] for lines in zip(*tables, strict=True)]
    return [line for table in tables for line in table]


def _build_panel_table(panel: Panel, x_label: str) -> Table:
    header = [f"%; {panel.title}" if panel.title else "%"]
    header += [f"{x_label} {x_value}".strip() for x_value in panel.x_values]
    lines = [
        [series.title, *map(format_percent, series.values, series.intervals)]
        for series in panel.series
    ]
    counts_by_x = zip(*(series.counts for series in panel.series), strict=True)
    return [header, *lines, ["n", *map(_format_count_range, counts_by_x)]]


def _format_count_range(counts: Sequence[int]) -> str:
    nonzero = sorted(set(counts) - {0}) or [0]
    return f"{nonzero[0]} to {nonzero[-1]}" if len(nonzero) > 1 else str(nonzero[0])
