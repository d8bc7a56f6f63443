"""How a step's batch is padded and split, so that it divides among devices and fits on them."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Int

from nla_jax.arithmetic import ceil_divide, round_up
from nla_jax.models.sequence_packing import PackingShape, assign_rows
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import AnyMesh

MAX_SLOTS = 16  # sequences in a packed row


@dataclass(frozen=True)
class MicrobatchPlan:
    """How one stage splits its batches.

    Attributes:
        padded_batch_size: In rows for SFT, and in prompts for GRPO.
        microbatch_size: A micro-batch holds at most as many tokens, on each shard, as this many
            sequences of the maximum length. Shorter sequences are packed more densely.
        num_sampling_batches: GRPO samples its rollouts in this many parts.
        rematerialize: If not None, it overrides the runtime's choice.
        max_tokens: If not None, it replaces `microbatch_size` once the maximum length is known.
    """

    padded_batch_size: int
    microbatch_size: int
    num_sampling_batches: int = 1
    rematerialize: bool | None = None
    max_tokens: int | None = None

    @classmethod
    def create(
        cls,
        batch_size: int,
        num_shards: int,
        max_microbatch_size: int | None = None,
        max_sampling_size: int | None = None,
        *,
        group_size: int = 1,
        rematerialize: bool | None = None,
    ) -> "MicrobatchPlan":
        """Split a batch as evenly as the limits allow.

        Args:
            batch_size: In rows or prompts.
            num_shards: Of the batch axis.
            max_microbatch_size: In sequences on each shard; by default there is no limit.
            max_sampling_size: In prompts on each shard; by default there is no limit.
            group_size: Sequences for each prompt.
            rematerialize: See the attribute.
        """
        rows_per_shard = ceil_divide(batch_size, num_shards)
        num_sequences = rows_per_shard * group_size
        num_microbatches = ceil_divide(num_sequences, max_microbatch_size or num_sequences)
        num_sampling_batches = ceil_divide(rows_per_shard, max_sampling_size or rows_per_shard)
        return cls(
            round_up(rows_per_shard, num_sampling_batches) * num_shards,
            ceil_divide(num_sequences, num_microbatches),
            num_sampling_batches,
            rematerialize,
        )

    def get_packing_shape(self, mesh: AnyMesh, max_length: int) -> PackingShape:
        """Return the shape for sequences of unknown lengths up to `max_length`."""
        return self._list_shapes(mesh, max_length)[-1]

    def fit_packing_shape(
        self, mesh: AnyMesh, lengths: Int[np.ndarray, "batches shards b"], max_length: int
    ) -> PackingShape:
        """Return the shape that computes the fewest tokens on sample batches of `lengths`."""
        overhead = get_platform_profile(mesh).tokens_per_weight_read
        shortest = lengths[lengths > 0].min()
        costs = {}
        for largest in self._list_shapes(mesh, max_length):
            length = largest.row_length
            num_slots = min(largest.num_slots, int(length // shortest))
            _, slot_lengths = _assign_batches(lengths, PackingShape(1, length, num_slots))
            rows_needed = np.count_nonzero(np.asarray(slot_lengths)[..., 0], axis=-1).max(-1)
            for num_rows in range(1, largest.num_rows + 1):
                num_microbatches = np.ceil(rows_needed / num_rows).mean()
                shape = PackingShape(num_rows, length, num_slots)
                costs[shape] = num_microbatches * (num_rows * length + overhead)
        return min(costs, key=costs.__getitem__)

    def _list_shapes(self, mesh: AnyMesh, max_length: int) -> list[PackingShape]:
        """Row lengths are multiples of `max_length`, so packing is never worse than padding."""
        size = max(1, self.max_tokens // max_length) if self.max_tokens else self.microbatch_size
        profile = get_platform_profile(mesh)
        max_multiple = profile.packed_row_length // max_length
        return [
            PackingShape(
                size // multiple,
                round_up(multiple * max_length, profile.matmul_alignment),
                MAX_SLOTS,
            )
            for multiple in range(1, max(1, min(max_multiple, size, MAX_SLOTS)) + 1)
        ]


_assign_batches = jax.jit(jax.vmap(jax.vmap(assign_rows, (0, None)), (0, None)), static_argnums=1)
