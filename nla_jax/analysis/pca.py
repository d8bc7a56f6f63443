"""The FVE of a PCA projection at every rank."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from nla_jax.analysis.linalg import (
    center_directions,
    compute_dot_products,
    compute_eigenpairs,
    compute_gram_matrix,
)
from nla_jax.analysis.paired_data import check_no_shared_rows
from nla_jax.autoencoder.metrics import (
    check_variance,
    check_vectors,
    compute_variance,
    convert_mse_to_fve,
)
from nla_jax.errors import InputError
from nla_jax.runtime.platform import JitFunction

BATCH_SIZE = 1024


@dataclass(frozen=True)
class Capacity:
    """A PCA curve.

    Attributes:
        spectrum: Each component's fraction of the training variance, in descending order.
        fve: The evaluation FVE at each rank, from 0.
        known_ranks: The number of components that the training rows determine.
    """

    spectrum: Float[np.ndarray, " D"]
    fve: Float[np.ndarray, " D+1"]
    known_ranks: int

    def rank_of(self, fve: float) -> float | None:
        """Return the interpolated rank that first reaches `fve`; None if above `known_ranks`."""
        sufficient_ranks = np.flatnonzero(self.fve[: self.known_ranks + 1] >= fve)
        if not len(sufficient_ranks):
            return None
        ranks = [max(0, sufficient_ranks[0] - 1), sufficient_ranks[0]]
        return float(np.interp(fve, self.fve[ranks], ranks))

    def rank_for_share(self, share: float) -> int:
        """Return the lowest rank that explains the fraction `share` of the training variance."""
        return min(int(np.searchsorted(self.spectrum.cumsum(), share)) + 1, len(self.spectrum))


def capacity(training: ArrayLike, vectors: ArrayLike, variance: float | None = None) -> Capacity:
    """Fit PCA to unit vectors, and score the projections of other vectors at every rank.

    Args:
        training: The `[N, D]` vectors to fit.
        vectors: The `[B, D]` vectors to evaluate.
        variance: The FVE denominator. Default: the variance of `vectors`.

    Returns:
        The spectrum and the FVE curve.

    Raises:
        InputError: A set is malformed or has no variance, or a vector is in both.
    """
    check_variance(variance)
    train_vectors = check_vectors(training, source="training vectors")
    eval_vectors = check_vectors(vectors, train_vectors.shape[1])
    variance = variance or compute_variance(eval_vectors)
    if not variance or not len(eval_vectors) or not compute_variance(train_vectors[:BATCH_SIZE]):
        raise InputError("training and vectors each need at least two different vectors")
    check_no_shared_rows(train_vectors, eval_vectors)

    centered, mean = center_directions(train_vectors)
    eigenvalues, components = compute_eigenpairs(_compute_scatter_matrix(centered))
    error_sums = np.zeros(len(mean) + 1)
    for start in range(0, len(eval_vectors), BATCH_SIZE):
        batch = center_directions(eval_vectors[start : start + BATCH_SIZE], mean)[0]
        errors = _compute_errors_by_rank(batch, mean, components)
        error_sums += np.asarray(errors).sum(0, np.float64)
    spectrum = np.asarray(eigenvalues, np.float64)[::-1]
    fves = convert_mse_to_fve(error_sums / len(eval_vectors), variance)
    return Capacity(spectrum / spectrum.sum(), fves, min(len(train_vectors) - 1, len(mean)))


@JitFunction
def _compute_scatter_matrix(centered: Float[Array, "B D"]) -> Float[Array, "D D"]:
    return compute_gram_matrix(centered.T)


@JitFunction
def _compute_errors_by_rank(
    centered: Float[Array, "B D"], mean: Float[Array, " D"], components: Float[Array, "D D"]
) -> Float[Array, "B D+1"]:
    """Compute each row's MSE at each rank, from sums over the discarded components.

    For a unit vector x with residual e, cos(x, x - e) depends only on |e|^2 and x.e. Computing
    1 - cos from the squared sine avoids cancellation when the error is small.
    """

    def sum_discarded(terms: Float[Array, "B D"]) -> Float[Array, "B D+1"]:
        return jnp.pad(jnp.cumsum(terms, axis=1)[:, ::-1], ((0, 0), (0, 1)))

    coordinates = compute_dot_products(centered, components)
    mean_coordinates = compute_dot_products(mean[None], components)
    residual_squared = sum_discarded(coordinates * coordinates)
    residual_dot = sum_discarded(coordinates * (coordinates + mean_coordinates))
    projection_squared = jnp.maximum(1 - 2 * residual_dot + residual_squared, 1e-12)
    cosine = (1 - residual_dot) / jnp.sqrt(projection_squared)
    sine_squared = (residual_squared - residual_dot * residual_dot) / projection_squared
    return jnp.where(cosine > 0.5, 2 * sine_squared / (1 + cosine), 2 - 2 * cosine)
