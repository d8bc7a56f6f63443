"""The bootstrap that re-estimates FVE's denominator."""

import numpy as np

from nla_jax import fve, mse
from nla_jax.studies.faithfulness.support import bootstrap_fves
from tests.helpers import tiny_models

VECTORS = tiny_models.make_vectors(4) + 1
PREDICTIONS = tiny_models.make_vectors(4, seed=1) + 1
ERRORS = mse(PREDICTIONS, VECTORS)[:, None]
DOCUMENT_IDS = list("aabb")


def test_bootstrap_fves_uses_variance_of_each_sample():
    samples = bootstrap_fves(ERRORS, VECTORS, DOCUMENT_IDS, seed=0)
    expected = [fve(PREDICTIONS[rows], VECTORS[rows]) for rows in ([0, 1], [2, 3], [0, 1, 2, 3])]
    np.testing.assert_allclose(np.unique(samples.round(9)), sorted(expected), atol=1e-8)


def test_bootstrap_fves_is_empty_for_one_scored_document():
    assert not len(bootstrap_fves(np.ones((2, 1)), VECTORS, DOCUMENT_IDS, seed=0))


def test_bootstrap_fves_depends_on_seed():
    first, second = (bootstrap_fves(ERRORS, VECTORS, DOCUMENT_IDS, seed) for seed in (0, 1))
    assert not np.array_equal(first, second)
