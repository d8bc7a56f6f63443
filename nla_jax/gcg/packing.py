"""Packing candidate suffixes into rows of a static width.

A candidate equals the current text before its substitution, so only the suffix from there is run.
"""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import struct
from jaxtyping import Array, Bool, Float, Int

SUFFIXES_PER_ROW = 6


@struct.dataclass
class Substitutions:
    """C single-token substitutions for each of B texts."""

    columns: Int[Array, "B C"]
    tokens: Int[Array, "B C"]
    valid: Bool[Array, "B C"]


@struct.dataclass
class PackedSuffixes:
    """R rows of W tokens for each text, each with P slots. A column is an index into the text."""

    columns: Int[Array, "BR W"]
    branch_positions: Int[Array, "BR W"]  # the substituted column of each token's candidate
    new_tokens: Int[Array, "BR W"]  # the token that this candidate inserts
    slots: Int[Array, "BR W"]  # each token's slot; `SUFFIXES_PER_ROW` marks padding
    last_indices: Int[Array, "BR P"]  # the index in its row of each slot's last token
    candidate_indices: Int[
        Array, "B RP"
    ]  # the index of each slot's candidate; C marks an empty slot

    @property
    def mask(self) -> Bool[Array, "BR W"]:
        """The mask of tokens that are not padding."""
        return self.slots < SUFFIXES_PER_ROW

    def gather_tokens(self, texts: Int[Array, "B T"], ahead: int = 0) -> Int[Array, "BR W"]:
        """Gather each candidate's tokens from `texts`, shifted left by `ahead` columns."""
        rows = jnp.repeat(texts, len(self.columns) // len(texts), axis=0)
        tokens = jnp.take_along_axis(rows, self.columns + ahead, axis=1, mode="clip")
        return jnp.where(self.columns + ahead == self.branch_positions, self.new_tokens, tokens)

    def sum_by_slot(self, values: Float[Array, "BR W"]) -> Float[Array, "BR P"]:
        """Sum per-token `values` within each slot."""
        in_slot = self.slots[:, None] == jnp.arange(SUFFIXES_PER_ROW)[:, None]
        return jnp.where(in_slot, values[:, None], 0).sum(-1)

    def scatter_add(
        self, totals: Float[Array, "B C"], values: Float[Array, "BR P"]
    ) -> Float[Array, "B C"]:
        """Scatter-add per-slot `values` to the `totals` of their candidates."""

        def scatter_add(row_totals: Array, indices: Array, row_values: Array) -> Array:
            return row_totals.at[indices].add(row_values, mode="drop")

        indices = self.candidate_indices
        return jax.vmap(scatter_add)(totals, indices, values.reshape(indices.shape))


def pack_suffixes(
    substitutions: Substitutions,
    ends: Int[Array, " B"],
    pending: Bool[Array, "B C"],
    priorities: Float[Array, "B C"],
    num_rows: int,
    width: int,
) -> tuple[PackedSuffixes, Bool[Array, "B C"]]:
    """Pack as many pending suffixes as fit.

    Args:
        substitutions: A suffix starts at its substitution's column.
        ends: The exclusive end column of each text's suffixes.
        pending: The candidates that remain to be packed.
        priorities: A row starts with the highest priority, then takes the longest that fit.
        num_rows: The number of rows per text, R.
        width: The number of tokens per row, W.

    Returns:
        The packed rows, and the mask of candidates that are still pending.
    """
    lengths = jnp.where(pending, ends[:, None] - substitutions.columns, 0)
    assign_slots = jax.vmap(partial(_assign_slots, num_rows, width))
    remaining_lengths, (indices, starts, stops) = assign_slots(lengths, priorities)
    starts = rearrange(starts, "b (r p) -> (b r) p", r=num_rows)
    stops = rearrange(stops, "b (r p) -> (b r) p", r=num_rows)
    slots = jnp.sum(jnp.arange(width)[:, None] >= stops[:, None], axis=-1)

    def broadcast_to_tokens(per_slot: Array) -> Array:
        return jnp.take_along_axis(per_slot.reshape(starts.shape), slots, axis=1, mode="clip")

    def gather_to_tokens(per_candidate: Array) -> Array:
        return broadcast_to_tokens(jnp.take_along_axis(per_candidate, indices, axis=1, mode="clip"))

    branch_positions = gather_to_tokens(substitutions.columns)
    packed = PackedSuffixes(
        columns=branch_positions + jnp.arange(width) - broadcast_to_tokens(starts),
        branch_positions=branch_positions,
        new_tokens=gather_to_tokens(substitutions.tokens),
        slots=slots,
        last_indices=jnp.maximum(stops - 1, 0),
        candidate_indices=indices,
    )
    return packed, remaining_lengths > 0


def _assign_slots(
    num_rows: int, width: int, lengths: Int[Array, " C"], priorities: Float[Array, " C"]
) -> tuple[Int[Array, " C"], tuple[Array, Array, Array]]:
    """Return `lengths` with packed entries zeroed, and each slot's candidate, start and stop."""

    def fill_slot(carry: tuple[Array, Array], is_row_start: Array) -> tuple[tuple, tuple]:
        lengths, start = carry
        start = jnp.where(is_row_start, 0, start)
        fits = (lengths > 0) & (start + lengths <= width)
        best = jnp.where(fits, jnp.where(is_row_start, priorities, lengths), -jnp.inf).argmax()
        index = jnp.where(fits[best], best, len(lengths))
        length = jnp.where(fits[best], lengths[best], 0)
        return (lengths.at[best].add(-length), start + length), (index, start, start + length)

    is_row_start = jnp.arange(num_rows * SUFFIXES_PER_ROW) % SUFFIXES_PER_ROW == 0
    (lengths, _), slots = jax.lax.scan(fill_slot, (lengths, jnp.int32(0)), is_row_start)
    return lengths, slots
