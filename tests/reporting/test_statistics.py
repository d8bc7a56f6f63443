"""Significance tests and the bootstrap."""

import numpy as np
import pytest

from nla_jax.reporting.statistics import compute_mcnemar_p_value, run_bootstrap


def test_mcnemar_p_value_is_exact_binomial_test_of_discordant_pairs():
    p_value = compute_mcnemar_p_value([True] * 9 + [False], [False] * 8 + [True] * 2)
    assert p_value == pytest.approx(20 / 512)


def test_mcnemar_p_value_is_one_without_discordant_pairs():
    assert compute_mcnemar_p_value([True], [True]) == 1


def test_bootstrap_weights_equal_resampling_by_index():
    values = np.random.default_rng(1).normal(size=7)
    sums = run_bootstrap(lambda weights: weights @ values, 7, np.random.default_rng(0), 1201)
    expected = values[np.random.default_rng(0).integers(7, size=(1201, 7))].sum(1)
    np.testing.assert_allclose(sums, expected, atol=1e-12)
