"""Grouping records by their labels, and turning the groups' statistics into chart data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from nla_jax.reporting.plots import Panel, Series
from nla_jax.reporting.statistics import compute_bootstrap_interval, compute_wilson_interval
from nla_jax.studies.base import Record

Stats = dict[str, Any]
GroupStats = list[Stats]  # for each group, its labels and its statistics
OVERALL = "overall"
NUM_BOOTSTRAP_SAMPLES = 10_000


def add_overall_group(records: Sequence[Record], label: str) -> list[Record]:
    """Append a copy of every record in which `label` is `OVERALL`."""
    return [*records, *({**record, label: OVERALL} for record in records)]


def aggregate_by(
    records: Iterable[Record],
    labels: Sequence[str],
    compute_stats: Callable[[Sequence[Record]], Stats],
) -> GroupStats:
    """Group records, and compute each group's statistics.

    Args:
        records: The records to group.
        labels: The keys to group by. A missing key counts as None.
        compute_stats: Computes the statistics of one group.

    Returns:
        One entry per combination of label values that occurs, in order of first occurrence.
    """
    groups = defaultdict(list)
    for record in records:
        groups[tuple(record.get(label) for label in labels)].append(record)
    return [
        dict(zip(labels, values, strict=True)) | compute_stats(group)
        for values, group in groups.items()
    ]


def compute_rate(records: Sequence[Record]) -> Stats:
    """Return the rate of `correct` among independent records, with its Wilson interval."""
    num_correct = sum(record["correct"] for record in records)
    return {
        "rate": num_correct / len(records),
        "interval": compute_wilson_interval(num_correct, len(records)),
        "n": len(records),
    }


def compute_clustered_mean(
    records: Sequence[Record],
    cluster_key: str,
    seed: int,
    value_key: str = "correct",
    output_key: str = "rate",
    num_samples: int = NUM_BOOTSTRAP_SAMPLES,
) -> Stats:
    """Compute a mean with a cluster bootstrap interval.

    Args:
        records: The observations.
        cluster_key: Records with equal values of this key are resampled together.
        seed: Seeds the bootstrap.
        value_key: The key to average.
        output_key: The key of the mean in the result.
        num_samples: The number of bootstrap samples.

    Returns:
        The mean, its `interval`, and the numbers of records (`n`) and clusters (`groups`).
    """
    values = np.array([record[value_key] for record in records], float)
    clusters, indices = np.unique([record[cluster_key] for record in records], return_inverse=True)
    interval = compute_bootstrap_interval(values, indices, np.random.default_rng(seed), num_samples)
    return {
        output_key: values.mean(),
        "interval": interval,
        "n": len(records),
        "groups": len(clusters),
    }


def compute_mean_fve(records: Sequence[Record], seed: int) -> Stats:
    """Return the mean `fve`, with a bootstrap interval over documents."""
    return compute_clustered_mean(records, "doc_id", seed, "fve", "fve")


def get_unique_values(records: Iterable[Record], key: str) -> list[Any]:
    return list(dict.fromkeys(record[key] for record in records))


def make_series(
    stats: GroupStats,
    title: str,
    x_key: str,
    x_values: Sequence[Any],
    style: tuple[int, int] | None = None,
    **filters: Any,
) -> Series:
    """Select the rates or FVEs of one chart series.

    Args:
        stats: The result of `aggregate_by`.
        title: The legend entry.
        x_key: The label on the x axis.
        x_values: The values of `x_key` to show.
        style: See `Series.style`.
        **filters: The required values of other labels.

    Returns:
        The series, with NaN where no group matches.
    """
    matches = {group[x_key]: group for group in stats if filters.items() <= group.items()}
    groups = [matches.get(x_value, {}) for x_value in x_values]
    intervals = [group.get("interval") or (np.nan, np.nan) for group in groups]
    values = [group["rate"] if "rate" in group else group.get("fve", np.nan) for group in groups]
    return Series(title, values, intervals, style, [group.get("n", 0) for group in groups])


def make_panel(
    stats: GroupStats,
    title: str,
    x_key: str,
    x_values: Sequence[Any],
    conditions: Sequence[str],
    **filters: Any,
) -> Panel:
    """Call `make_series` for each of `conditions`, which are values of the label `arm`."""
    series = [make_series(stats, name, x_key, x_values, arm=name, **filters) for name in conditions]
    return Panel(title, x_values, series)
