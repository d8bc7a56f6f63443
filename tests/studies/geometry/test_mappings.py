"""The cache of fitted mappings, and the extrapolation of their scaling curves."""

import pytest

from nla_jax.analysis.paired_data import FitResult
from nla_jax.data.activations import ActivationDataset
from nla_jax.studies.activation_study import EvalSet
from nla_jax.studies.geometry import mappings
from tests.helpers import tiny_models

SIZES = [10, 1000, 2000, 4000]


def test_fit_mappings_caches_mlp_by_seed(tmp_path, monkeypatch):
    seeds = []

    def fit_identity(data, seed):
        seeds.append(seed)
        return FitResult({}, 1.0, lambda sources: sources)

    monkeypatch.setattr(mappings, "fit_mlp", fit_identity)
    train_set = ActivationDataset(tiny_models.make_vectors(4), list("abcd"))
    eval_set = EvalSet(tiny_models.make_vectors(2, seed=1), list("ef"), None, 1.0)
    for seed in (0, 42, 0, 42):
        mappings.fit_mappings([train_set] * 2, [eval_set] * 2, ["MLP"], [4], seed, tmp_path)
    assert seeds == [0, 42]


def test_extrapolate_size_follows_power_law():
    fves = [-0.9, *(1 - 4 * size**-0.25 for size in SIZES[1:])]
    assert mappings.extrapolate_size(0.75, SIZES, fves) == pytest.approx(65536)


def test_extrapolate_size_is_none_for_decreasing_curve():
    assert mappings.extrapolate_size(0.75, SIZES, [0.3, 0.3, 0.2, 0.1]) is None
