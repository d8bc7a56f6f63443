import jax
import numpy as np
import pytest

from nla_jax import Explanation, InputError, fve, mse
from nla_jax.autoencoder.metrics import compute_squared_error
from nla_jax.reporting.statistics import compute_bootstrap_interval, sample_negative_indices
from tests.helpers import tiny_models


def test_fve_matches_definition():
    vectors = tiny_models.make_vectors(50) + 1
    predicted = 9 * (vectors + tiny_models.make_vectors(50, seed=1))
    scaled_vectors, scaled_predictions = (
        32**0.5 * x / np.linalg.norm(x, axis=1)[:, None] for x in (vectors, predicted)
    )
    errors = np.mean((scaled_vectors - scaled_predictions) ** 2, axis=1)
    variance = np.mean((scaled_vectors - scaled_vectors.mean(0)) ** 2)
    assert fve(predicted, vectors) == pytest.approx(1 - errors.mean() / variance, rel=1e-5)
    assert fve(predicted[0], vectors[0], variance=0.5) == pytest.approx(
        1 - errors[0] / 0.5, abs=1e-6
    )
    tiny_models.assert_close(
        [mse(predicted, vectors), compute_squared_error(predicted, vectors)], [errors] * 2, 1e-5
    )


def test_fve_is_negative_for_mean_vector():
    vectors = tiny_models.make_vectors(2000) + 1
    assert fve(np.tile(vectors.mean(0), (2000, 1)), vectors) < 0


def test_fve_is_near_minus_one_for_unrelated_vectors():
    vectors = tiny_models.make_vectors(2000) + 1
    assert fve(vectors[::-1], vectors) == pytest.approx(-1, abs=0.05)


@pytest.mark.parametrize(
    ("predicted", "vectors", "message"),
    [
        ([[1, 0], [0, 1]], [[1, 0], [np.nan, 1]], "row 1 holds NaN"),
        ([[1, 0], [0, 1]], [[0, 0], [0, 1]], "row 0 is zero"),
        ([[1, 0, 0], [0, 1, 0]], [[1, 0], [0, 1]], "width 3"),
        ([[1, 0]], [[1, 0], [0, 1]], "1 predictions for 2 vectors"),
        ([1, 0], [1, 1], "two different vectors"),
        ([[1, 0], [0, 1]], [[1, 1], [2, 2]], "two different vectors"),
    ],
)
def test_fve_rejects_invalid_input(predicted, vectors, message):
    with pytest.raises(InputError, match=message):
        fve(predicted, vectors)


def test_squared_error_has_finite_gradient_at_zero():
    gradient = jax.grad(lambda x: compute_squared_error(x, tiny_models.make_vectors(1)).sum())(
        np.zeros((1, 32))
    )
    assert np.isfinite(gradient).all()


def test_bootstrap_resamples_documents():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(25), 16)
    values = rng.normal(size=25)[groups]
    low, high = compute_bootstrap_interval(values, groups, rng)
    assert (high - low) / (2 * 1.96) == pytest.approx(values.std() / 5, rel=0.1)


def test_negative_indices_come_from_other_documents():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 7, 60)
    negative_indices = sample_negative_indices(groups, rng)
    assert sorted(negative_indices) == list(range(60))
    assert (groups[negative_indices] != groups).all()


@pytest.mark.parametrize(
    ("completion", "text", "closed"),
    [
        ("x<explanation>\na\n\nb\n</explanation> c</explanation>", "a\n\nb", True),
        ("<explanation>\ncut of", "<explanation>\ncut of", False),
        ("</explanation> backwards <explanation>", "</explanation> backwards <explanation>", False),
    ],
)
def test_parse_extracts_text_only_from_closed_tags(completion, text, closed):
    assert Explanation.parse(completion, []) == Explanation(text, [], closed)
