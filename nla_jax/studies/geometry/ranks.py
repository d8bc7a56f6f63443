"""A PCA curve with results marked on it, as JSON, a table and a chart."""

from collections.abc import Mapping
from typing import TypedDict

from nla_jax.analysis.pca import Capacity
from nla_jax.reporting.plots import Chart, Panel, Series
from nla_jax.reporting.tables import Table, format_percent


class RankMark(TypedDict):
    name: str
    fve: float
    rank: float | None  # None: above `known_ranks`


class RankSummary(TypedDict):
    width: int
    known_ranks: int
    rank_for_half: int
    rank_for_nine_tenths: int
    marks: list[RankMark]
    spectrum: list[float]
    fve_by_rank: list[float]


def summarize_curve(curve: Capacity, marked_fves: Mapping[str, float]) -> RankSummary:
    """Serialize `curve`, with the equivalent rank of each of `marked_fves`."""
    return {
        "width": len(curve.spectrum),
        "known_ranks": curve.known_ranks,
        "rank_for_half": curve.rank_for_share(0.5),
        "rank_for_nine_tenths": curve.rank_for_share(0.9),
        "marks": [
            {"name": name, "fve": fve, "rank": curve.rank_of(fve)}
            for name, fve in marked_fves.items()
        ],
        "spectrum": curve.spectrum.tolist(),
        "fve_by_rank": curve.fve.tolist(),
    }


def build_rank_table(spaces: Mapping[str, RankSummary]) -> Table:
    table = []
    for name, space in spaces.items():
        table.append([f"%; {name}, {space['width']} wide", "FVE", "rank equivalent"])
        for mark in space["marks"]:
            rank = f"over {space['known_ranks']}" if mark["rank"] is None else f"{mark['rank']:.1f}"
            table.append([mark["name"], format_percent(mark["fve"]), rank])
    return table


def build_rank_chart(spaces: Mapping[str, RankSummary]) -> Chart:
    panels = [
        Panel(
            name,
            range(1, space["known_ranks"] + 1),
            [Series("PCA", space["fve_by_rank"][1 : space["known_ranks"] + 1])],
            points=[
                (mark["name"], mark["rank"], mark["fve"])
                for mark in space["marks"]
                if mark["rank"] is not None and mark["rank"] >= 1
            ],
        )
        for name, space in spaces.items()
    ]
    return Chart("FVE", panels, "rank", is_line_plot=True, num_columns=2, log_x=True)
