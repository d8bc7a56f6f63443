"""Hooks that read and edit the residual stream.

Layer L is the output of block L, counted from 0 and before the final norm; `EMBEDDING_LAYER` is the
input of block 0. Positions count a sequence's tokens from 0, prefix included. Layers, positions and
vectors are arrays, so new values never recompile.
"""

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

EMBEDDING_LAYER = -1
PAD_POSITION = -1  # the position of padding, and of an unused slot in a hook
EDIT_SAVE_NAME = "edit_site"  # always saved; recomputing it would repeat a block's last matmul


def compute_l2_norm(vectors: Float[Array, "*B D"]) -> Float[Array, "*B 1"]:
    # The epsilon is inside the root, which keeps the gradient finite at zero.
    return jnp.sqrt(jnp.sum(jnp.square(vectors.astype(jnp.float32)), -1, keepdims=True) + 1e-24)


def l2_normalize(vectors: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
    return vectors / compute_l2_norm(vectors)


def take_columns(
    array: Shaped[Array, "B T ..."], columns: Int[Array, "B P"]
) -> Shaped[Array, "B P ..."]:
    return jax.vmap(lambda row, indices: row[indices])(array, columns)


def _find_columns(
    requested: Int[ArrayLike, "B P"], positions: Int[Array, "B T"]
) -> tuple[Int[Array, "B P"], Bool[Array, "B P"]]:
    """Return the column of each requested position, and whether its row has that position."""
    positions = positions[:, :, None]
    matches = (positions == jnp.asarray(requested)[:, None, :]) & (positions != PAD_POSITION)
    return matches.argmax(1), matches.any(1)


@struct.dataclass
class ActivationEdit:
    """Replaces the hidden states at `positions` of one layer with `vectors`, or adds to them.

    Attributes:
        norm_matched: Whether each vector is first scaled to the norm of its hidden state.
        by_column: Whether `positions` are column indices. Packed rows repeat positions.
    """

    layer: Int[ArrayLike, ""]
    positions: Int[ArrayLike, "B P"]
    vectors: Float[ArrayLike, "B P D"]
    add: bool = struct.field(pytree_node=False, default=False)
    norm_matched: bool = struct.field(pytree_node=False, default=False)
    by_column: bool = struct.field(pytree_node=False, default=False)

    def apply(
        self, hidden: Float[Array, "B T D"], positions: Int[Array, "B T"], layer: Int[ArrayLike, ""]
    ) -> Float[Array, "B T D"]:
        """Return the edited output of `layer`. Only the edited columns are read and written."""
        if self.by_column:
            columns = jnp.asarray(self.positions)
            is_present = columns != PAD_POSITION
        else:
            columns, is_present = _find_columns(self.positions, positions)
        vectors = jnp.asarray(self.vectors, jnp.float32)
        current = checkpoint_name(take_columns(hidden, columns), EDIT_SAVE_NAME)
        if self.norm_matched:
            vectors = l2_normalize(vectors) * compute_l2_norm(current)
        is_active = is_present & jnp.equal(layer, self.layer)
        columns = jnp.where(is_active, columns, hidden.shape[1])  # out of bounds, so dropped

        def update_row(row: Array, indices: Array, values: Array) -> Array:
            # The gradient of `set` takes several passes over the row, and that of `add` none.
            if not self.add:
                row = jnp.where((jnp.arange(len(row))[:, None] == indices).any(1)[:, None], 0, row)
            return row.at[indices].add(values, mode="drop")

        return jax.vmap(update_row)(hidden, columns, vectors)


@struct.dataclass
class ActivationCapture:
    """Records the hidden states at `positions` of `layers`, after any edit there."""

    layers: Int[ArrayLike, " C"]
    positions: Int[ArrayLike, "B P"]

    def record(
        self,
        captured: Float[ArrayLike, "C B P D"],
        hidden: Float[Array, "B T D"],
        positions: Int[Array, "B T"],
        layer: Int[ArrayLike, ""],
    ) -> Float[Array, "C B P D"]:
        """Return `captured` with the entries for `layer` taken from `hidden`."""
        columns, is_present = _find_columns(self.positions, positions)
        is_active = jnp.equal(self.layers, layer)[:, None, None] & is_present
        return jnp.where(is_active[..., None], take_columns(hidden, columns), captured)
