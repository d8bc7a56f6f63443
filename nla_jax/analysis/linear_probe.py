"""Binary logistic regression under nested, grouped cross-validation."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

NUM_FOLDS = 5
MIN_GROUPS = 3  # one each for testing, validation and training
C_VALUES = np.logspace(-4, 4, 9)  # inverse regularization strengths, as in scikit-learn


def predict_with_nested_cv(
    features: Float[np.ndarray, "B D"],
    labels: Bool[np.ndarray, " B"],
    groups: Int[np.ndarray, " B"],
) -> Bool[np.ndarray, " B"]:
    """Compute out-of-fold predictions, selecting C on inner folds.

    Args:
        features: The inputs.
        labels: The classes.
        groups: Rows of one group are always in the same fold.

    Returns:
        Each row's prediction by a model whose weights and C depend on no row of its group.
    """
    # L2-penalized fits are invariant to rotation, and this one leaves at most B columns.
    inputs = np.transpose(np.linalg.qr(features.astype(np.float64).T, mode="r"))
    predictions = np.empty_like(labels)
    for is_test in _make_fold_masks(groups):
        train_inputs = inputs[~is_test]
        train_labels = labels[~is_test]
        accuracies = []
        for is_validation in _make_fold_masks(groups[~is_test]):
            predictions_by_c = _fit_and_predict(
                train_inputs[~is_validation],
                train_labels[~is_validation],
                train_inputs[is_validation],
                C_VALUES,
            )
            accuracies.append((predictions_by_c == train_labels[is_validation]).mean(1))
        best_index = np.mean(accuracies, axis=0).round(12).argmax()  # ties go to the smallest C
        [predictions[is_test]] = _fit_and_predict(
            train_inputs, train_labels, inputs[is_test], C_VALUES[[best_index]]
        )
    return predictions


def _make_fold_masks(groups: Int[np.ndarray, " B"]) -> Iterator[Bool[np.ndarray, " B"]]:
    """Assign the k-th group, in sorted order, to fold `k % NUM_FOLDS`."""
    folds = np.unique(groups, return_inverse=True)[1] % NUM_FOLDS
    return (folds == fold for fold in range(folds.max() + 1))


def _fit_and_predict(
    train_inputs: Float[np.ndarray, "B D"],
    train_labels: Bool[np.ndarray, " B"],
    test_inputs: Float[np.ndarray, "U D"],
    c_values: Float[np.ndarray, " C"],
) -> Bool[np.ndarray, "C U"]:
    from sklearn.linear_model import LogisticRegression

    mean = train_inputs.mean(0)
    scale = np.sqrt(np.square(train_inputs - mean).sum(1).mean()) or 1.0
    train_inputs = (train_inputs - mean) / scale
    test_inputs = (test_inputs - mean) / scale
    models = (LogisticRegression(C=c_value, max_iter=5000) for c_value in c_values)
    return np.array(
        [model.fit(train_inputs, train_labels).predict(test_inputs) for model in models]
    )
