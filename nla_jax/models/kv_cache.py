"""The KV cache of a decoding batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Int

from nla_jax.arithmetic import ceil_divide
from nla_jax.models.attention import KeyValues
from nla_jax.models.hooks import PAD_POSITION
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import constrain_sharding

MIN_SLOTS_PER_READ_SIZE = 24


@struct.dataclass
class KVCache:
    """A ring buffer in which all rows write to the same slot. Empty slots have `PAD_POSITION`.

    It wraps around only if finished rows are refilled.
    """

    entries: KeyValues
    num_written: Int[Array, ""]
    mesh: Mesh = struct.field(pytree_node=False)

    @classmethod
    def from_prefill(cls, prompts: KeyValues, mesh: Mesh, capacity: int) -> "KVCache":
        return cls(prompts, jnp.int32(prompts.positions.shape[1]), mesh).grow(capacity)

    @property
    def capacity(self) -> int:
        return self.entries.positions.shape[1]

    def grow(self, capacity: int) -> "KVCache":
        """Append empty slots. The cache must not have wrapped around."""
        old, padding = self.entries, (0, capacity - self.capacity)

        def extend(array: Array, slot_axis: int) -> Array:
            array = jnp.pad(array, [padding if axis == slot_axis else (0, 0) for axis in range(5)])
            return constrain_sharding(array, self.mesh, None, "batch", "heads")

        positions = jnp.pad(old.positions, [(0, 0), padding], constant_values=PAD_POSITION)
        return replace(
            self, entries=KeyValues(extend(old.keys, 4), extend(old.values, 3), positions)
        )

    def reserve_slots(self, positions: Int[Array, "B 1"]) -> "KVCache":
        """Take the next slot for tokens at `positions`; each layer then writes to it."""
        old, slot = self.entries, self.num_written % self.capacity
        positions = jax.lax.dynamic_update_slice(old.positions, positions, (0, slot))
        entries = KeyValues(old.keys, old.values, positions)
        return replace(self, entries=entries, num_written=self.num_written + 1)

    def write(self, layer: Int[Array, ""], new: KeyValues) -> "KVCache":
        old, slot = self.entries, jax.lax.rem(self.num_written - 1, self.capacity)
        update = partial(jax.lax.dynamic_update_slice, allow_negative_indices=False)
        keys = update(old.keys, new.keys[None], (layer, 0, 0, 0, slot))
        values = update(old.values, new.values[None], (layer, 0, 0, slot, 0))
        return replace(self, entries=KeyValues(keys, values, old.positions))

    def read(self, layer: Int[Array, ""], attend: Callable[[KeyValues], Array]) -> Array:
        """Call `attend` on a layer's entries, without most of the slots that are still empty."""
        entries = self.entries
        _, num_rows, num_heads, head_dim, capacity = entries.keys.shape

        def attend_to_first(size: int) -> Array:
            start = (layer, 0, 0, 0, 0)
            take = partial(jax.lax.dynamic_slice, allow_negative_indices=False)
            keys = take(entries.keys, start, (1, num_rows, num_heads, head_dim, size))
            values = take(entries.values, start, (1, num_rows, num_heads, size, head_dim))
            return attend(KeyValues(keys[0], values[0], entries.positions[:, :size]))

        max_sizes = get_platform_profile(self.mesh).cache_read_sizes
        num_sizes = max(1, min(max_sizes, capacity // MIN_SLOTS_PER_READ_SIZE))
        step = ceil_divide(capacity, num_sizes)
        sizes = [min(step * (index + 1), capacity) for index in range(num_sizes)]
        branches = [partial(attend_to_first, size) for size in sizes]
        return jax.lax.switch((self.num_written - 1) // step, branches)  # the index is clamped

    def replace_rows(self, is_replaced: Bool[Array, " B"], prompts: KeyValues) -> "KVCache":
        """Clear some rows, and put their `prompts` in the slots that were written last."""
        old, length = self.entries, prompts.positions.shape[1]
        columns = (jnp.arange(self.capacity) - self.num_written + length) % self.capacity
        # One select over the whole cache stays in place, where a scatter would transpose it.
        keys, values = (
            jnp.where(
                is_replaced[:, None, None, None], jnp.take(new, columns, axis, mode="clip"), x
            )
            for x, new, axis in ((old.keys, prompts.keys, 4), (old.values, prompts.values, 3))
        )
        positions = jnp.take(prompts.positions, columns, 1, fill_value=PAD_POSITION)
        positions = jnp.where(is_replaced[:, None], positions, old.positions)
        return replace(self, entries=KeyValues(keys, values, positions))
