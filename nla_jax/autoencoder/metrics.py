"""Fraction of variance explained (FVE). All metrics ignore the vectors' norms."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from nla_jax.errors import InputError
from nla_jax.models.hooks import l2_normalize

MIN_VARIANCE = 1e-9  # A smaller variance is rounding error among identical directions.
MIN_SQUARED_NORM = 1e-18
ROWS_PER_CHUNK = 4096


def check_vectors(
    vectors: ArrayLike,
    width: int | None = None,
    source: object = "vectors",
    first_row: int = 0,
    zero_allowed: bool = False,
) -> Float[np.ndarray, "B D"]:
    """Validate vectors and convert them to a float32 matrix.

    Args:
        vectors: One vector `[D]`, or several `[B, D]`.
        width: The required hidden size, if any.
        source: The parameter or file that errors name.
        first_row: The index of the first row in `source`.
        zero_allowed: Accept zero vectors.

    Returns:
        The matrix.

    Raises:
        InputError: If the shape is wrong, or a row is not finite or is zero.
    """
    try:
        rows = np.asarray(vectors, np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: expected rows of numbers, all of one width") from error
    if rows.ndim not in (1, 2):
        raise InputError(f"{source}: expected [rows, width], got shape {rows.shape}")
    rows = np.atleast_2d(rows)
    if width is not None and rows.shape[1] != width:
        raise InputError(
            f"{source}: the vectors have width {rows.shape[1]}, and the NLA needs {width}"
        )
    squared_norms = np.einsum("bd,bd->b", rows, rows)
    for is_invalid, cause in (
        (~np.isfinite(squared_norms), "holds NaN, infinity or a value too large to square"),
        (
            (squared_norms < MIN_SQUARED_NORM) & (not zero_allowed),
            "is zero, so it has no direction",
        ),
    ):
        if is_invalid.any():
            raise InputError(f"{source}: row {first_row + is_invalid.argmax()} {cause}")
    return rows


def compute_squared_error(
    predicted: Float[Array, "B D"], vectors: Float[Array, "B D"]
) -> Float[Array, " B"]:
    """Compute `mse` in JAX, without validation. Each row's value equals 2 (1 - cosine)."""
    return jnp.sum(jnp.square(l2_normalize(predicted) - l2_normalize(vectors)), axis=-1)


def mse(predicted: ArrayLike, vectors: ArrayLike) -> Float[np.ndarray, " B"]:
    """Compute each row's mean squared error, after scaling both vectors to norm sqrt(D).

    Args:
        predicted: The reconstructions, `[D]` or `[B, D]`.
        vectors: The original activations, of the same shape.

    Returns:
        The errors, from 0 to 4.

    Raises:
        InputError: If the shapes differ, or a row is not finite or is zero.
    """
    targets = check_vectors(vectors)
    predictions = check_vectors(predicted, targets.shape[1], "predictions")
    if len(predictions) != len(targets):
        raise InputError(f"there are {len(predictions)} predictions for {len(targets)} vectors")
    return np.square(normalize_rows(predictions) - normalize_rows(targets)).sum(-1)


def compute_cosines(first: ArrayLike, second: ArrayLike) -> Float[np.ndarray, " B"]:
    """Compute the cosine similarity of corresponding rows."""
    return 1 - mse(first, second) / 2


def compute_variance(vectors: ArrayLike) -> float | None:
    """Compute FVE's denominator, 1 - |mean unit vector|^2; None if all directions are equal."""
    rows = check_vectors(vectors)
    return compute_chunked_variance(
        rows[start : start + ROWS_PER_CHUNK] for start in range(0, len(rows), ROWS_PER_CHUNK)
    )


def compute_chunked_variance(chunks: Iterable[Float[np.ndarray, "B D"]]) -> float | None:
    """Like `compute_variance`, with one chunk of rows in memory at a time."""
    direction_sum = np.zeros(1)
    num_rows = 0
    for chunk in chunks:
        direction_sum = direction_sum + normalize_rows(chunk).sum(0)
        num_rows += len(chunk)
    variance = float(1 - np.square(direction_sum / num_rows).sum()) if num_rows else 0
    return variance if variance > MIN_VARIANCE else None


def check_variance(variance: float | None) -> None:
    """Raise `InputError` unless `variance` is None or in (0, 1]."""
    if variance is not None and not 0 < variance <= 1:
        raise InputError(f"variance must be above 0 and at most 1, not {variance}")


def fve(predicted: ArrayLike, vectors: ArrayLike, variance: float | None = None) -> float:
    """Compute the fraction of variance explained, 1 - mean MSE / variance.

    Args:
        predicted: The reconstructions, `[D]` or `[B, D]`.
        vectors: The original activations, of the same shape.
        variance: The denominator. Default: the variance of `vectors`.

    Returns:
        The FVE of the set: at most 1, and possibly negative.

    Raises:
        InputError: If an argument is invalid, or `vectors` has no variance and none is given.
    """
    check_variance(variance)
    errors = mse(predicted, vectors)
    variance = variance or compute_variance(vectors)
    if variance is None or not len(errors):
        raise InputError("FVE needs two different vectors, or at least one and `variance`")
    return float(convert_mse_to_fve(errors.mean(), variance))


def convert_mse_to_fve(error: ArrayLike, variance: float) -> Float[np.ndarray, " *B"]:
    """Convert MSE to FVE, elementwise."""
    return 1 - np.asarray(error) / variance


def normalize_rows(rows: Float[np.ndarray, "B D"]) -> Float[np.ndarray, "B D"]:
    """Scale rows to unit norm, in float64 because Gemma's total variance is only 0.03."""
    rows = rows.astype(np.float64)
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)
