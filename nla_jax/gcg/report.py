"""The GCG summary table, the chart of FVE by beta, and a page that marks the changed tokens."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nla_jax.gcg.runner import Optimization
from nla_jax.reporting.html import write_page
from nla_jax.reporting.plots import Chart, Panel, Series, save_chart
from nla_jax.storage.files import write_json
from nla_jax.storage.result_log import Row

REPORT_SUFFIXES = (".summary.json", ".png", ".svg", ".html")
MAX_PAGE_ROWS = 300
# The title and the number of decimals of each metric.
_COLUMNS = {
    "fve": ("FVE", 3),
    "fve_control": ("control FVE", 3),
    "edits": ("edits", 1),
    "nll_av": ("NLL, AV", 2),
    "nll_plain": ("NLL, plain", 2),
}


def build_summary_table(summary: Mapping[str, Any]) -> list[list[str]]:
    """Tabulate means with standard errors, and the FVE gain with its paired 95% interval."""

    def format_cells(metrics: Mapping[str, Any]) -> list[str]:
        means = (_format_mean(metrics.get(key), digits) for key, (_, digits) in _COLUMNS.items())
        return [*means, _format_gain(metrics.get("gain"))]

    return [
        ["", *(title for title, _ in _COLUMNS.values()), "FVE gain"],
        ["unedited", *format_cells(summary["unedited"])],
        *([f"beta {metrics['beta']:g}", *format_cells(metrics)] for metrics in summary["betas"]),
    ]


def write_report(result: Optimization, rows_file: Path) -> None:
    """Write the summary, the chart and the page beside `rows_file`, with `REPORT_SUFFIXES`."""
    summary = result.summary
    summary_path, png_path, svg_path, page_path = map(rows_file.with_suffix, REPORT_SUFFIXES)
    write_json(summary_path, summary)
    unedited_fve = summary["unedited"]["fve"]
    panel = Panel(
        "",
        [f"beta {metrics['beta']:g}" for metrics in summary["betas"]],
        [
            Series.from_means(title, [metrics[key] for metrics in summary["betas"]])
            for key, title in (("fve", "GCG"), ("fve_control", "as many random edits"))
        ],
        ("unedited", unedited_fve["mean"]) if unedited_fve else None,
    )
    write_page(
        page_path,
        "gcg.html",
        summary=summary,
        table=build_summary_table(summary),
        chart=save_chart(Chart("FVE (± 1 standard error)", [panel]), png_path, svg_path),
        rows=[
            row | {"segments": list(_split_segments(row))} for row in result.rows[:MAX_PAGE_ROWS]
        ],
        num_rows=len(result.rows),
    )


def _format_mean(stats: Mapping[str, Any] | None, digits: int) -> str:
    if not stats:
        return "-"
    error = "" if stats["se"] is None else f" ± {stats['se']:.{digits}f}"
    return f"{stats['mean']:.{digits}f}{error}"


def _format_gain(gain: Mapping[str, Any] | None) -> str:
    if not gain:
        return "-"
    interval = " ({:+.3f} to {:+.3f})".format(*gain["interval"]) if gain["interval"] else ""
    return f"{gain['mean']:+.3f}{interval}"


def _split_segments(row: Row) -> Iterator[tuple[str, str | None]]:
    """Yield segments of the optimized text, each with the token that it replaced, or None."""
    text = row["optimized"] or ""
    start = 0
    for change in row.get("changes", ()):
        yield text[start : change["at"]], None
        yield change["new"], change["old"]
        start = change["at"] + len(change["new"])
    yield text[start:], None
