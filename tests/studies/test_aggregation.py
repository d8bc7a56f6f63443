"""Grouped statistics."""

import numpy as np

from nla_jax.studies.aggregation import compute_clustered_mean, make_series


def test_clustered_mean_resamples_clusters_and_not_rows():
    records = [{"item": index % 4, "correct": index % 2} for index in range(400)]
    assert compute_clustered_mean(records, "item", seed=0, num_samples=2000)["interval"] == [0, 1]


def test_series_is_nan_for_missing_group():
    assert np.isnan(make_series([], "", "task", ["absent"]).values).all()
