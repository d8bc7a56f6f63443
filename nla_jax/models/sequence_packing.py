"""Pack sequences of mixed lengths into rows on the device, so that cost follows real tokens.

Sequences stay on their data shard. S is the number of shards, b the sequences on each, R the rows
of a micro-batch, W the row length and P the slots for sequences in a row.
"""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int, Shaped

from nla_jax.arithmetic import round_up
from nla_jax.models.hooks import PAD_POSITION, take_columns
from nla_jax.runtime.sharding import constrain_sharding, count_shards


@dataclass(frozen=True)
class PackingShape:
    """The shape of one micro-batch on one shard."""

    num_rows: int
    row_length: int
    num_slots: int

    def always_holds(self, num_sequences: int, max_length: int) -> bool:
        """Return whether one micro-batch suffices, whatever the sequences' lengths."""
        return self.num_rows * min(self.num_slots, self.row_length // max_length) >= num_sequences


@struct.dataclass
class PackedRows:
    """One micro-batch. An empty slot has length 0."""

    sequence_indices: Int[Array, "SR P"]  # within the shard
    lengths: Int[Array, "SR P"]
    row_length: int = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)

    @property
    def is_filled(self) -> Bool[Array, "SR P"]:
        return self.lengths > 0

    @property
    def first_columns(self) -> Int[Array, "SR P"]:
        return jnp.cumsum(self.lengths, axis=1) - self.lengths

    @property
    def last_columns(self) -> Int[Array, "SR P"]:
        return jnp.maximum(jnp.cumsum(self.lengths, axis=1) - 1, 0)

    @property
    def offsets(self) -> Int[Array, "SR W"]:
        """Each token's index in its sequence; `PAD_POSITION` in padding."""
        columns = jnp.arange(self.row_length)
        is_token = columns < self.lengths.sum(1, keepdims=True)
        return jnp.where(is_token, columns - self.broadcast_slots(self.first_columns), PAD_POSITION)

    def get_positions(self, start: int) -> Int[Array, "SR W"]:
        """Return each token's position, for sequences that follow a prefix of `start` tokens."""
        return jnp.where(self.offsets == PAD_POSITION, PAD_POSITION, start + self.offsets)

    def broadcast_slots(self, values: Shaped[Array, "SR P"]) -> Shaped[Array, "SR W"]:
        """Give each token the value of its slot."""
        ends = jnp.cumsum(self.lengths, axis=1)[:, None, :-1]
        return take_columns(values, jnp.sum(jnp.arange(self.row_length)[:, None] >= ends, axis=-1))

    def gather_sequences(self, values: Shaped[Array, "B ..."]) -> Shaped[Array, "SR P ..."]:
        """Look up a value for each slot's sequence."""
        return self._gather(values, self.sequence_indices)

    def gather_tokens(self, values: Shaped[Array, "B T"], shift: int = 0) -> Shaped[Array, "SR W"]:
        """Look up each token's value, in column `offset - shift` of its sequence, or column 0."""
        columns = jnp.maximum(self.offsets - shift, 0)
        return self._gather(values, self.broadcast_slots(self.sequence_indices), columns)

    def scatter_sequences(self, values: Shaped[Array, "SR P"], size: int) -> Shaped[Array, " B"]:
        """Return each slot's value at its sequence's index in the batch, and 0 elsewhere."""
        zeros = self._split_shards(jnp.zeros(size, values.dtype))
        updates = map(
            self._split_shards, (self.sequence_indices, jnp.where(self.is_filled, values, 0))
        )
        scattered = jax.vmap(lambda x, indices, update: x.at[indices].add(update))(zeros, *updates)
        return constrain_sharding(scattered.ravel(), self.mesh, "batch")

    def _gather(self, values: Array, *indices: Array) -> Array:
        gathered = jax.vmap(lambda shard, *index: shard[index])(
            *map(self._split_shards, (values, *indices))
        )
        return constrain_sharding(rearrange(gathered, "s r ... -> (s r) ..."), self.mesh, "batch")

    def _split_shards(self, array: Array) -> Array:
        return rearrange(array, "(s r) ... -> s r ...", s=count_shards(self.mesh, "batch"))


@struct.dataclass
class PackedSequences:
    """All rows of a batch, the occupied ones first."""

    sequence_indices: Int[Array, "S rows P"]
    lengths: Int[Array, "S rows P"]
    shape: PackingShape = struct.field(pytree_node=False)
    mesh: Mesh = struct.field(pytree_node=False)
    is_single_microbatch: bool = struct.field(pytree_node=False)

    @classmethod
    def from_lengths(
        cls, lengths: Int[Array, " B"], max_length: int, shape: PackingShape, mesh: Mesh
    ) -> "PackedSequences":
        """Pack sequences of at most `max_length` tokens. Rows are lengthened to that if need be."""
        shape = replace(shape, row_length=max(shape.row_length, max_length))
        by_shard = lengths.reshape(count_shards(mesh, "batch"), -1)
        tables = jax.vmap(partial(assign_rows, shape=shape))(by_shard)
        sequence_indices, lengths = (constrain_sharding(x, mesh, "batch") for x in tables)
        is_single_microbatch = shape.always_holds(by_shard.shape[1], max_length)
        return cls(sequence_indices, lengths, shape, mesh, is_single_microbatch)

    @property
    def num_microbatches(self) -> Int[Array, ""]:
        """How many micro-batches hold a sequence, on the fullest shard."""
        return (self.lengths[:, :: self.shape.num_rows, 0] > 0).sum(1).max()

    def get_microbatch(self, index: Int[Array, ""] | int) -> PackedRows:
        size = self.shape.num_rows
        sequence_indices, lengths = (
            rearrange(jax.lax.dynamic_slice_in_dim(x, index * size, size, 1), "s r p -> (s r) p")
            for x in (self.sequence_indices, self.lengths)
        )
        return PackedRows(sequence_indices, lengths, self.shape.row_length, self.mesh)


def assign_rows(
    lengths: Int[Array, " b"], shape: PackingShape
) -> tuple[Int[Array, "rows P"], Int[Array, "rows P"]]:
    """Pack by first-fit decreasing. Return the index and length of the sequence in each slot."""
    max_rows = round_up(len(lengths), shape.num_rows)

    def add_sequence(state: tuple[Array, Array], length: Array) -> tuple[tuple, tuple]:
        num_tokens, num_sequences = state
        fits = (num_tokens + length <= shape.row_length) & (num_sequences < shape.num_slots)
        row = jnp.where(length > 0, fits.argmax(), max_rows)  # out of bounds, so dropped
        is_chosen = jnp.arange(max_rows) == row
        slot = jnp.sum(is_chosen * num_sequences)
        return (num_tokens + is_chosen * length, num_sequences + is_chosen), (row, slot)

    order = jnp.argsort(-lengths)
    zeros = jnp.zeros(max_rows, jnp.int32)
    _, (rows, slots) = jax.lax.scan(add_sequence, (zeros, zeros), lengths[order])
    table = jnp.zeros((max_rows, shape.num_slots), jnp.int32).at[rows, slots]
    return table.set(order, mode="drop"), table.set(lengths[order], mode="drop")
