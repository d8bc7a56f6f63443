"""Linear and RBF kernel ridge regression. One eigendecomposition serves every penalty."""

from collections.abc import Callable, Sequence
from functools import partial

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nla_jax.analysis.linalg import compute_dot_products, compute_eigenpairs, compute_gram_matrix
from nla_jax.analysis.paired_data import Centered, FitResult, RegressionData, select_best_fit
from nla_jax.arithmetic import ceil_divide
from nla_jax.runtime.platform import JitFunction

PENALTIES = tuple(np.logspace(-4, 2, 13).tolist())
KERNEL_WIDTHS = (0.5, 1.0, 2.0, 4.0)
NUM_MEDIAN_ROWS = 1000  # used to estimate the median squared distance
MAX_KERNEL_ROWS = 24_000  # the eigendecomposition takes about 20 bytes per kernel entry


def fit_ridge(data: RegressionData, penalties: Sequence[float] = PENALTIES) -> FitResult:
    """Fit linear ridge regression, in the primal or the dual form, whichever is smaller.

    Args:
        data: The training and validation rows.
        penalties: The candidates, as multiples of the mean eigenvalue.

    Returns:
        The fit with the highest validation FVE.
    """
    inputs = data.inputs
    num_rows, num_features = inputs.shape
    if num_rows < num_features:
        kernel = _gram_step(inputs)
        return _sweep_penalties(
            data, kernel, data.targets, lambda rows: _dot_step(rows, inputs), penalties
        )
    scatter, cross_products = _compute_normal_equations(inputs, data.targets)
    return _sweep_penalties(data, scatter, cross_products, lambda rows: rows, penalties)


def fit_kernel_ridge(
    data: RegressionData,
    widths: Sequence[float] = KERNEL_WIDTHS,
    penalties: Sequence[float] = PENALTIES,
) -> FitResult:
    """Fit ridge regression with an RBF kernel.

    Args:
        data: The training and validation rows.
        widths: The candidates for 1 / gamma, as multiples of the median squared distance.
        penalties: The candidates, as multiples of the mean eigenvalue.

    Returns:
        The fit with the highest validation FVE.
    """
    subset = data.inputs[:: ceil_divide(len(data.inputs), NUM_MEDIAN_ROWS)]
    distances = np.asarray(_distance_step(subset, subset))[np.triu_indices(len(subset), 1)]
    median = max(float(np.median(distances)) if len(distances) else 0, 1e-12)

    def fit_width(width: float) -> FitResult:
        gamma = 1 / (width * median)
        compute_kernel = partial(_compute_rbf_kernel, data.inputs, gamma)
        return _sweep_penalties(
            data, compute_kernel(data.inputs), data.targets, compute_kernel, penalties, gamma=gamma
        )

    return select_best_fit(list(map(fit_width, widths)))


def _sweep_penalties(
    data: RegressionData,
    matrix: Float[Array, "N N"],
    right_side: Float[Array | np.ndarray, "N Q"],
    compute_features: Callable[[Centered], Centered],
    penalties: Sequence[float],
    **settings: float,
) -> FitResult:
    """Select the penalty of `compute_features(x) @ inverse(matrix + penalty * I) @ right_side`."""
    eigenvalues, eigenvectors = compute_eigenpairs(matrix)
    matrix.delete()
    rotated_targets = _dot_step(right_side.T, eigenvectors)
    rotated_features = _dot_step(compute_features(data.validation_inputs), eigenvectors)
    grid = [penalty * max(float(eigenvalues.mean()), 1e-12) for penalty in penalties]
    fves = [
        data.compute_validation_fve(
            _apply_shrinkage(rotated_features, eigenvalues, penalty, rotated_targets)
        )
        for penalty in grid
    ]
    best_penalty = grid[int(np.argmax(fves))]
    weights = _apply_shrinkage(rotated_targets, eigenvalues, best_penalty, eigenvectors.T)
    return data.make_result(
        settings | {"penalty": best_penalty},
        max(fves),
        lambda rows: _dot_step(compute_features(rows), weights),
    )


def _compute_squared_distances(
    left: Float[Array, "B D"], right: Float[Array, "C D"]
) -> Float[Array, "B C"]:
    squared_norms = jnp.square(left).sum(1)[:, None] + jnp.square(right).sum(1)
    return jnp.maximum(squared_norms - 2 * compute_dot_products(left, right), 0)


_dot_step = JitFunction(compute_dot_products)
_gram_step = JitFunction(compute_gram_matrix)
_distance_step = JitFunction(_compute_squared_distances)


@JitFunction
def _compute_rbf_kernel(
    train_inputs: Float[Array, "C D"], gamma: float, inputs: Float[Array, "B D"]
) -> Float[Array, "B C"]:
    return jnp.exp(-gamma * _compute_squared_distances(inputs, train_inputs))


@JitFunction
def _compute_normal_equations(
    inputs: Float[Array, "B P"], targets: Float[Array, "B Q"]
) -> tuple[Float[Array, "P P"], Float[Array, "P Q"]]:
    return compute_gram_matrix(inputs.T), compute_dot_products(inputs.T, targets.T)


@JitFunction
def _apply_shrinkage(
    left: Float[Array, "B N"],
    eigenvalues: Float[Array, " N"],
    penalty: float,
    right: Float[Array, "C N"],
) -> Float[Array, "B C"]:
    return compute_dot_products(left / (eigenvalues + penalty), right)
