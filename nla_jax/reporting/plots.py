"""Chart specifications, and their rendering with matplotlib's non-interactive API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import numpy as np

from nla_jax.arithmetic import ceil_divide
from nla_jax.storage.files import atomic_write

# Okabe and Ito's colorblind-safe palette.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999", "#F0E442")
HATCHES = ("", "///", "...")
GRAY_STYLE = (COLORS.index("#999999"), 0)
MARKERS = "os^vDP*X"
MAX_MARKED_POINTS = 30  # a longer line has no markers
_RC_PARAMS: Any = {
    "text.parse_math": False,  # labels may be user text
    "axes.spines.top": False,
    "axes.spines.right": False,
    "hatch.color": "white",
    "svg.hashsalt": "nla",
}


@dataclass(frozen=True)
class Series:
    """One value per x value of a panel. A missing value, or interval bound, is NaN."""

    title: str
    values: Sequence[float]
    intervals: Sequence[Sequence[float]] = ()
    style: tuple[int, int] | None = None  # indices into `COLORS` and `HATCHES`
    counts: Sequence[int] = ()  # the sample size of each value

    @classmethod
    def from_means(cls, title: str, stats: Sequence[Mapping[str, Any] | None]) -> Self:
        """Plot results of `compute_mean_and_error`, with intervals of one standard error."""
        means = [entry["mean"] if entry else np.nan for entry in stats]
        errors = [entry["se"] if entry and entry["se"] else np.nan for entry in stats]
        intervals = [
            (mean - error, mean + error) for mean, error in zip(means, errors, strict=True)
        ]
        return cls(title, means, intervals)


@dataclass(frozen=True)
class Panel:
    """One subplot. Reference lines are `(label, value)`, and points are `(label, x, y)`."""

    title: str
    x_values: Sequence[Any]
    series: Sequence[Series]
    horizontal_line: tuple[str, float] | None = None
    vertical_line: tuple[str, float] | None = None  # only in a line plot
    points: Sequence[tuple[str, float, float]] = ()  # only in a line plot


@dataclass(frozen=True)
class Chart:
    """A grid of bar charts or line plots with one legend."""

    y_label: str
    panels: Sequence[Panel]
    x_label: str = ""
    is_line_plot: bool = False  # requires numeric x values
    num_columns: int = 1
    is_rate: bool = False  # values are in [0, 1], and are shown in percent
    log_x: bool = False


@dataclass(frozen=True)
class HeatMap:
    """A matrix that is shown in percent. NaN cells are blank."""

    label: str
    row_labels: Sequence[str]
    column_labels: Sequence[str]
    values: Sequence[Sequence[float]]
    outline_diagonal: bool = False
    color_limits: tuple[float, float] | None = None  # in percent. None: the range of `values`


def save_chart(chart: Chart | HeatMap, png_path: Path, svg_path: Path) -> bytes:
    """Render a chart to two files.

    Args:
        chart: The specification.
        png_path: The PNG file to write.
        svg_path: The SVG file to write.

    Returns:
        The SVG, for embedding in a page.
    """
    from matplotlib import rc_context

    with rc_context(_RC_PARAMS):
        figure = _draw_chart(chart) if isinstance(chart, Chart) else _draw_heat_map(chart)
        for path, image_format in ((png_path, "png"), (svg_path, "svg")):
            buffer = BytesIO()
            figure.savefig(buffer, format=image_format, dpi=130, metadata={"Date": None})
            with atomic_write(path) as temporary_path:
                temporary_path.write_bytes(buffer.getvalue())
    return buffer.getvalue()


def _draw_chart(chart: Chart) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    panels = chart.panels
    num_columns = min(chart.num_columns, len(panels))
    num_rows = ceil_divide(len(panels), num_columns)
    if chart.is_line_plot:
        width_in_bars = 20
    else:
        width_in_bars = max(len(panel.x_values) * max(5, len(panel.series) + 1) for panel in panels)
    width_inches = min(16, max(7, num_columns * (1 + 0.19 * width_in_bars)))
    figure = Figure(figsize=(width_inches, 1 + 2.9 * num_rows), layout="constrained")
    # A title's index selects its color or marker, so these are consistent across panels.
    titles = list(dict.fromkeys(series.title for panel in panels for series in panel.series))
    titles += dict.fromkeys(title for panel in panels for title, _, _ in panel.points)
    draw_panel = _draw_lines if chart.is_line_plot else _draw_bars
    legend: dict[str, Any] = {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(
            num_rows, num_columns, index + 1, title=panel.title, xlabel=chart.x_label
        )
        draw_panel(axes, panel, titles)
        axes.set_ylabel("" if index % num_columns else chart.y_label)
        if panel.horizontal_line:
            label, y = panel.horizontal_line
            axes.axhline(y, color="black", linestyle="--", label=label)
        if chart.log_x:
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.xaxis.set_minor_formatter("")
        if chart.is_rate:
            axes.set_ylim(-0.01, 1.03)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    legend_columns = max(1, int(width_inches * 10 / (8 + max(map(len, legend), default=0))))
    figure.legend(
        legend.values(), legend, loc="outside upper center", ncols=legend_columns, frameon=False
    )
    return figure


def _draw_bars(axes: Any, panel: Panel, titles: list[str]) -> None:
    width = 0.8 / len(panel.series)
    for index, series in enumerate(panel.series):
        centers = np.arange(len(panel.x_values)) + (index - (len(panel.series) - 1) / 2) * width
        hatch_index, color_index = divmod(titles.index(series.title), len(COLORS))
        if series.style:
            color_index, hatch_index = series.style
        color = COLORS[color_index]
        hatch = HATCHES[hatch_index]
        axes.bar(centers, series.values, width, label=series.title, color=color, hatch=hatch)
        axes.vlines(centers, *np.transpose(series.intervals), color="#333333", linewidth=0.8)
        # A baseline distinguishes a value of 0 from a missing value.
        is_missing = np.isnan(series.values)
        present = centers[~is_missing]
        axes.hlines(np.zeros_like(present), present - width / 2, present + width / 2, color=color)
        for x in centers[is_missing]:
            axes.text(x, 0, " missing", rotation=90, ha="center", va="bottom", color="grey", size=7)
    axes.set_xticks(range(len(panel.x_values)), list(map(str, panel.x_values)))
    axes.set_xlim(-0.6, len(panel.x_values) - 0.4)


def _draw_lines(axes: Any, panel: Panel, titles: list[str]) -> None:
    for series in panel.series:
        color = COLORS[titles.index(series.title) % len(COLORS)]
        is_present = ~np.isnan(series.values)
        x_values = np.array(panel.x_values)[is_present]
        y_values = np.array(series.values)[is_present]
        style = "o-" if len(x_values) <= MAX_MARKED_POINTS else "-"
        axes.plot(x_values, y_values, style, color=color, label=series.title, clip_on=False)
        if series.intervals:
            lower, upper = np.array(series.intervals)[is_present].T
            axes.fill_between(x_values, lower, upper, color=color, alpha=0.15, lw=0)
    for title, x, y in panel.points:
        marker = MARKERS[titles.index(title) % len(MARKERS)]
        axes.plot(x, y, marker, color="black", markerfacecolor="white", markersize=7, label=title)
    if panel.vertical_line:
        label, x = panel.vertical_line
        axes.axvline(x, color="black", linestyle=":", label=label)
    axes.locator_params("x", integer=True)


def _draw_heat_map(chart: HeatMap) -> Any:
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    values = 100 * np.array(chart.values, float)
    figure = Figure(figsize=2 + np.array(values.shape[::-1]) * (1.1, 0.6), layout="constrained")
    axes = figure.add_subplot()
    image = axes.imshow(values, cmap="Blues", aspect="auto", clim=chart.color_limits)
    figure.colorbar(image, label=f"{chart.label}, %")
    for row, column in np.argwhere(~np.isnan(values)):
        value = values[row, column]
        text_color = "white" if value > np.interp(0.6, (0, 1), image.get_clim()) else "black"
        axes.text(column, row, f"{value:.1f}", ha="center", va="center", color=text_color)
        if chart.outline_diagonal and row == column:
            corner = (column - 0.48, row - 0.48)
            axes.add_patch(Rectangle(corner, 0.96, 0.96, fill=False, color=COLORS[1], lw=2.5))
    axes.set_xticks(range(len(chart.column_labels)), chart.column_labels)
    axes.set_yticks(range(len(chart.row_labels)), chart.row_labels)
    return figure
