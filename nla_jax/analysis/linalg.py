"""Full-precision matmuls and the eigendecomposition shared by the regression and PCA code."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nla_jax.models.matmul import apply_cpu_fusion_barrier, einsum_with_dtype
from nla_jax.runtime.platform import JitFunction

NUM_GRAM_BLOCKS = 4  # per side; by symmetry, only 10 of the 16 blocks are computed


def center_directions(
    vectors: Float[np.ndarray, "B D"], mean: Float[np.ndarray, " D"] | None = None
) -> tuple[Float[np.ndarray, "B D"], Float[np.ndarray, " D"]]:
    """Normalize `vectors` and subtract `mean`, by default their own. Also return that mean."""
    directions = vectors / np.sqrt(np.einsum("bd,bd->b", vectors, vectors))[:, None]
    if mean is None:
        mean = directions.mean(0, np.float64).astype(np.float32)
    directions -= mean
    return directions, mean


def compute_dot_products(
    left: Float[Array, "B D"], right: Float[Array, "C D"]
) -> Float[Array, "B C"]:
    return einsum_with_dtype(
        "bd,cd->bc", apply_cpu_fusion_barrier(left), apply_cpu_fusion_barrier(right), "float32"
    )


def compute_gram_matrix(rows: Float[Array, "B D"]) -> Float[Array, "B B"]:
    """Compute `rows @ rows.T` from its lower triangular blocks."""
    blocks = jnp.array_split(rows, min(NUM_GRAM_BLOCKS, len(rows)))
    indices = range(len(blocks))
    lower = [[compute_dot_products(blocks[i], blocks[j]) for j in range(i + 1)] for i in indices]
    return jnp.block([[lower[i][j] if j <= i else lower[j][i].T for j in indices] for i in indices])


@JitFunction
def compute_eigenpairs(
    matrix: Float[Array, "N N"],
) -> tuple[Float[Array, " N"], Float[Array, "N N"]]:
    """Return a positive semi-definite matrix's ascending eigenvalues, and eigenvectors as rows."""
    eigenvalues, eigenvectors = jnp.linalg.eigh(matrix, symmetrize_input=False)
    return jnp.maximum(eigenvalues, 0), eigenvectors.T
