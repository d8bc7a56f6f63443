"""The inputs and the result of a regression between two activation spaces."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from jaxtyping import Array, Float

from nla_jax.analysis.linalg import center_directions
from nla_jax.autoencoder.metrics import compute_variance, fve
from nla_jax.errors import InputError

VALIDATION_FRACTION = 0.1  # of the documents
Centered = Float[Array | np.ndarray, "B D"]


@dataclass(frozen=True)
class FitResult:
    """A fitted mapping from raw source vectors, with its selected hyperparameters."""

    settings: dict[str, float]
    validation_fve: float
    predict: Callable[[Float[np.ndarray, "B P"]], Float[np.ndarray, "B Q"]]


@dataclass(frozen=True)
class RegressionData:
    """Centered unit vectors for training, and rows of other documents for validation.

    It holds no evaluation rows, so these cannot influence hyperparameter selection.
    """

    inputs: Float[np.ndarray, "B P"]
    targets: Float[np.ndarray, "B Q"]
    input_mean: Float[np.ndarray, " P"]
    target_mean: Float[np.ndarray, " Q"]
    validation_inputs: Float[np.ndarray, "V P"]
    validation_vectors: Float[np.ndarray, "V Q"]  # raw targets
    variance: float

    @classmethod
    def split(
        cls,
        sources: Float[np.ndarray, "N P"],
        targets: Float[np.ndarray, "N Q"],
        documents: Sequence[object],
    ) -> Self:
        """Hold out the first documents for validation, and center the rest.

        Args:
            sources: Raw vectors of the source space.
            targets: The corresponding vectors of the target space.
            documents: The document id of each row.

        Returns:
            The split data.

        Raises:
            InputError: All rows are from one document.
        """
        ranks = {doc_id: rank for rank, doc_id in enumerate(dict.fromkeys(documents))}
        num_validation_documents = max(1, round(VALIDATION_FRACTION * len(ranks)))
        is_validation = np.array([ranks[doc_id] < num_validation_documents for doc_id in documents])
        if is_validation.all():
            raise InputError(f"a regression needs rows from at least 2 documents, got {len(ranks)}")
        inputs, input_mean = center_directions(sources[~is_validation])
        centered_targets, target_mean = center_directions(targets[~is_validation])
        return cls(
            inputs,
            centered_targets,
            input_mean,
            target_mean,
            validation_inputs=center_directions(sources[is_validation], input_mean)[0],
            validation_vectors=targets[is_validation],
            # A single row has no variance, and any denominator gives the same ranking.
            variance=compute_variance(targets[is_validation]) or 1.0,
        )

    def compute_validation_fve(self, predictions: Centered) -> float:
        """Score centered predictions for `validation_inputs`."""
        vectors = np.asarray(predictions) + self.target_mean
        return fve(vectors, self.validation_vectors, self.variance)

    def make_result(
        self,
        settings: dict[str, float],
        validation_fve: float,
        predict_centered: Callable[[Centered], Centered],
    ) -> FitResult:
        """Wrap `predict_centered`, which maps centered unit vectors, to take raw vectors."""

        def predict(sources: Float[np.ndarray, "B P"]) -> Float[np.ndarray, "B Q"]:
            inputs = center_directions(sources, self.input_mean)[0]
            return np.asarray(predict_centered(inputs)) + self.target_mean

        return FitResult(settings, validation_fve, predict)


def select_best_fit(fits: Sequence[FitResult]) -> FitResult:
    return max(fits, key=lambda fit: fit.validation_fve)


def check_no_shared_rows(
    train_vectors: Float[np.ndarray, "N D"], eval_vectors: Float[np.ndarray, "B D"]
) -> None:
    """Raise `InputError` if a vector is in both sets."""
    eval_indices = {vector.tobytes(): index for index, vector in enumerate(eval_vectors)}
    for train_index, vector in enumerate(train_vectors):
        if (eval_index := eval_indices.get(vector.tobytes())) is not None:
            raise InputError(
                f"evaluation row {eval_index} is also training row {train_index}; take the two "
                "sets from different documents, and exclude positions in a shared prefix"
            )
