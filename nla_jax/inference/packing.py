"""Pack texts of mixed lengths into rows on the host, for forward passes with little padding.

Each process passes its own texts, and all get the same number of batches, of the same shapes.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, count

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from nla_jax.arithmetic import ceil_divide, round_up
from nla_jax.inference.batching import pad_rows, round_to_bucket
from nla_jax.models.attention import QUERY_CHUNK, KeyValues
from nla_jax.models.hooks import PAD_POSITION
from nla_jax.models.params import Model
from nla_jax.models.transformer import forward
from nla_jax.runtime import distributed
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import count_local_shards, get_local_rows, shard_batch

MIN_ROW_LENGTH = 64  # short texts share one program, which costs little more than reading weights
IndexRows = Sequence[Sequence[int]]


@struct.dataclass
class PackedBatch:
    tokens: Int[Array, "B T"]
    positions: Int[Array, "B T"]  # from 0 in each text
    output_indices: Int[Array, "B P"]

    def compute_hidden_states(
        self, model: Model, last_layer: int | None, prefixes: Sequence[KeyValues] = ()
    ) -> Float[Array, "B P D"]:
        """Run each text as a continuation of `prefixes` alone."""
        start = sum(prefix.positions.shape[1] for prefix in prefixes)
        positions = jnp.where(self.positions == PAD_POSITION, PAD_POSITION, start + self.positions)
        is_packed = _can_hold_several_texts(positions.shape[1])
        return forward(
            model,
            self.tokens,
            positions,
            prefixes=prefixes,
            last_layer=last_layer,
            output_indices=self.output_indices,
            branch_positions=jnp.full_like(positions, start) if is_packed else None,
        ).hidden


def map_packed_batches(
    step: Callable[[PackedBatch], Array], mesh: Mesh, texts: IndexRows, positions: IndexRows
) -> list[np.ndarray]:
    """Return `step`'s outputs at each text's `positions`. Tokens after the last one are dropped."""
    lengths = [max(requested) + 1 for requested in positions]
    results: dict[int, np.ndarray] = {}

    def collect(rows: list[list[int]], outputs: Array) -> None:
        for row, row_outputs in zip(rows, get_local_rows(outputs, mesh), strict=True):
            ends = list(accumulate(len(positions[index]) for index in row))
            results.update(zip(row, np.split(row_outputs, ends), strict=False))

    pending = None
    for rows, row_length in pack_texts(lengths, mesh):
        tokens = [[id_ for i in row for id_ in texts[i][: lengths[i]]] for row in rows]
        counts = [[offset + 1 for i in row for offset in range(lengths[i])] for row in rows]
        columns = [
            [
                start + position
                for index, start in zip(
                    row, accumulate((lengths[i] for i in row), initial=0), strict=False
                )
                for position in positions[index]
            ]
            for row in rows
        ]
        num_outputs = round_to_bucket(distributed.all_reduce_max(max(map(len, columns))), 1)
        arrays = (
            pad_rows(tokens, row_length)[0],
            pad_rows(counts, row_length)[0] - 1,
            pad_rows(columns, min(num_outputs, row_length))[0],
        )
        # Fetch the previous batch only now, so that the device works while the host packs.
        batch = PackedBatch(*shard_batch(arrays, mesh))
        if pending:
            collect(*pending)
        pending = (rows, step(batch))
    if pending:
        collect(*pending)
    return [results[index] for index in range(len(texts))]


def pack_texts(lengths: Sequence[int], mesh: Mesh) -> Iterator[tuple[list[list[int]], int]]:
    """Yield each batch's rows of text indices, and its row length.

    A row takes the longest texts that fit.
    """
    num_shards, profile = count_local_shards(mesh), get_platform_profile(mesh)
    waiting = sorted(zip(lengths, count()))
    tokens_per_shard = distributed.all_reduce_max(ceil_divide(sum(lengths), num_shards))
    target_length = min(profile.packed_row_length, QUERY_CHUNK, tokens_per_shard)
    while longest := distributed.all_reduce_max(waiting[-1][0] if waiting else 0):
        row_length = round_to_bucket(max(longest, target_length), 4, smallest=MIN_ROW_LENGTH)
        rows: list[list[int]] = []
        max_rows = max(1, profile.tokens_per_batch // row_length) * num_shards
        while waiting and len(rows) < max_rows:
            rows.append([])
            capacity = row_length
            while num_fitting := bisect.bisect(waiting, (capacity, len(lengths))):
                length, index = waiting.pop(num_fitting - 1)
                rows[-1].append(index)
                capacity = capacity - length if _can_hold_several_texts(row_length) else 0
        num_rows = round_to_bucket(distributed.all_reduce_max(len(rows)), smallest=1)
        num_rows = min(max_rows, round_up(num_rows, num_shards))
        yield rows + [[] for _ in range(num_rows - len(rows))], row_length


def _can_hold_several_texts(row_length: int) -> bool:
    """Longer rows may run splash attention, which supports one text in a row."""
    return row_length <= QUERY_CHUNK
