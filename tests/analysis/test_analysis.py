"""Regression, PCA and probes, against scikit-learn and against data with a known answer."""

import jax
import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, PredefinedSplit, cross_val_predict
from sklearn.preprocessing import normalize

from nla_jax import InputError, capacity, fve
from nla_jax.analysis.linalg import compute_gram_matrix
from nla_jax.analysis.linear_probe import C_VALUES, predict_with_nested_cv
from nla_jax.analysis.mlp import fit_mlp
from nla_jax.analysis.paired_data import RegressionData
from nla_jax.analysis.ridge import PENALTIES, fit_kernel_ridge, fit_ridge
from tests.helpers.tiny_models import assert_close

MLP_GRID = [(6.4, 1e-2)]
PROBE_LABELS = np.repeat([False, True], 15)
PROBE_GROUPS = np.tile(np.arange(15), 2)


def sample_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def make_pairs(num_rows, width, nonlinearity=np.positive, noise=0.0, seed=0):
    sources = normalize(sample_normal(num_rows, width, seed=seed) + 0.3)
    signal = nonlinearity(sources @ sample_normal(width, 10))
    return sources, signal + noise * sample_normal(num_rows, 10, seed=seed + 1) + 0.2


def make_regression_data(nonlinearity):
    document_ids = [row // 3 for row in range(600)]
    return RegressionData.split(*make_pairs(600, 4, nonlinearity), document_ids)


def compute_method_fves(nonlinearity):
    """Return the test FVEs of ridge, kernel ridge and the MLP."""
    data = make_regression_data(nonlinearity)
    sources, targets = make_pairs(50, 4, nonlinearity, seed=7)
    fits = fit_ridge(data), fit_kernel_ridge(data), fit_mlp(data, seed=0, grid=MLP_GRID)
    return [fve(fit.predict(sources), targets) for fit in fits]


@pytest.mark.parametrize("num_rows", [200, 20], ids=["primal", "dual"])
def test_ridge_matches_sklearn_at_best_penalty(num_rows):
    sources, targets = make_pairs(num_rows, 24, noise=0.5)
    test_sources, _ = make_pairs(9, 24, seed=5)
    fit = fit_ridge(RegressionData.split(5 * sources, targets, range(num_rows)))
    num_validation = num_rows // 10
    inputs = sources[num_validation:]
    outputs = normalize(targets)[num_validation:]
    mean_eigenvalue = np.square(inputs - inputs.mean(0)).sum() / min(inputs.shape)
    models = [Ridge(mean_eigenvalue * penalty).fit(inputs, outputs) for penalty in PENALTIES]
    fves = [
        fve(model.predict(sources[:num_validation]), targets[:num_validation]) for model in models
    ]
    assert fit.validation_fve == pytest.approx(max(fves), abs=1e-4)
    assert_close(fit.predict(test_sources), models[np.argmax(fves)].predict(test_sources))


def test_kernel_ridge_matches_sklearn():
    sources, targets = make_pairs(200, 24, np.abs, 0.3)
    test_sources, _ = make_pairs(9, 24, seed=5)
    fit = fit_kernel_ridge(RegressionData.split(sources, targets, range(200)))
    model = KernelRidge(fit.settings["penalty"], kernel="rbf", gamma=fit.settings["gamma"])
    outputs = normalize(targets)[20:]
    mean = outputs.mean(0)
    expected = model.fit(sources[20:], outputs - mean).predict(test_sources) + mean
    assert_close(fit.predict(test_sources), expected)


def test_all_methods_fit_linear_mapping():
    assert min(compute_method_fves(np.positive)) > 0.95


def test_only_nonlinear_methods_fit_nonlinear_mapping():
    ridge_fve, *nonlinear_fves = compute_method_fves(np.abs)
    assert ridge_fve < 0.5 and min(nonlinear_fves) > 0.9


def test_mlp_depends_only_on_seed():
    data = make_regression_data(np.positive)
    fves = [fit_mlp(data, seed, MLP_GRID).validation_fve for seed in (0, 0, 1)]
    assert fves[0] == fves[1] != fves[2]


def test_split_holds_out_whole_documents():
    sources, targets = make_pairs(40, 4)
    data = RegressionData.split(sources, targets, [row % 10 for row in range(40)])
    np.testing.assert_array_equal(data.validation_vectors, targets[::10])
    assert len(data.inputs) == 36


@pytest.mark.parametrize("offset", [0.5, 8.0], ids=["high variance", "low variance, as in Gemma"])
def test_capacity_matches_sklearn_pca(offset):
    training, vectors = (
        sample_normal(num_rows, 12) * np.linspace(2, 0.2, 12) + offset for num_rows in (300, 40)
    )
    curve = capacity(training, vectors)
    for rank in range(1, 13):
        pca = PCA(rank).fit(normalize(training))
        expected = fve(pca.inverse_transform(pca.transform(normalize(vectors))), vectors)
        assert curve.fve[rank] == pytest.approx(expected, abs=1e-4)
    np.testing.assert_allclose(curve.spectrum, pca.explained_variance_ratio_, atol=1e-5)
    assert curve.fve[12] == 1 and curve.rank_of(1) == 12
    assert curve.fve[0] == pytest.approx(fve(np.tile(pca.mean_, (40, 1)), vectors), abs=1e-4)
    assert curve.rank_of(curve.fve[3:5].mean()) == pytest.approx(3.5)


def test_capacity_recovers_rank_of_low_rank_data():
    curve = capacity(*(sample_normal(num_rows, 5) @ sample_normal(5, 12) for num_rows in (300, 40)))
    assert 4 < curve.rank_of(0.9999) <= 5
    assert curve.rank_for_share(0.9999) == 5


def test_capacity_rank_is_none_above_known_ranks():
    assert capacity(sample_normal(4, 12), sample_normal(40, 12)).rank_of(0.99) is None


def test_capacity_rejects_row_in_both_sets():
    training = sample_normal(300, 12)
    vectors = sample_normal(40, 12)
    vectors[7] = training[21]
    with pytest.raises(InputError, match="evaluation row 7 is also training row 21"):
        capacity(training, vectors)


def test_gram_matrix_uses_highest_precision():
    text = jax.jit(compute_gram_matrix).lower(sample_normal(8, 3)).as_text()
    assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") == 10


class ScaledLogisticRegression(LogisticRegression):
    def fit(self, inputs, labels):
        self.mean_ = inputs.mean(0)
        self.scale_ = np.sqrt(inputs.var(0).sum())
        return super().fit((inputs - self.mean_) / self.scale_, labels)

    def predict(self, inputs):
        return super().predict((inputs - self.mean_) / self.scale_)


class GroupedGridSearch(GridSearchCV):
    def fit(self, inputs, labels):
        self.cv = PredefinedSplit(np.tile(np.arange(len(inputs) // 2) % 5, 2))
        return super().fit(inputs, labels)


def test_probe_matches_sklearn_nested_search():
    features = sample_normal(15, 40)[PROBE_GROUPS] + 0.5 * sample_normal(30, 40)
    features = (features + 0.3 * PROBE_LABELS[:, None]).astype(float)
    search = GroupedGridSearch(ScaledLogisticRegression(max_iter=5000), {"C": C_VALUES})
    folds = PredefinedSplit(PROBE_GROUPS % 5)
    expected = cross_val_predict(search, features, PROBE_LABELS, cv=folds)
    predictions = predict_with_nested_cv(features, PROBE_LABELS, PROBE_GROUPS)
    np.testing.assert_array_equal(predictions, expected)
    assert (predictions == PROBE_LABELS).mean() > 0.65


def test_probe_is_at_chance_for_identical_features_within_groups():
    features = sample_normal(15, 40)[PROBE_GROUPS]
    predictions = predict_with_nested_cv(features, PROBE_LABELS, PROBE_GROUPS)
    assert (predictions == PROBE_LABELS).mean() == 0.5
