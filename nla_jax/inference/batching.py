"""Split ragged rows into batches of few shapes, since each new shape compiles.

Each process passes its own rows, and all get the same number of batches, of the same shapes.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from nla_jax.arithmetic import round_up
from nla_jax.models.params import Model
from nla_jax.runtime import distributed
from nla_jax.runtime.platform import SHORT_DECODE_TOKENS, get_platform_profile
from nla_jax.runtime.sharding import count_local_shards, get_device_memory

DECODE_MEMORY_FRACTION = 0.2


class BatchShape(NamedTuple):
    num_rows: int  # on this process
    length: int


def round_to_bucket(size: int, steps_per_doubling: int = 2, smallest: int = 8) -> int:
    """Round up; with two steps, to 8, 12, 16, 24, 32, 48, ..."""
    size = max(size, smallest)
    return round_up(size, max(1, 2 ** (size.bit_length() - 1) // steps_per_doubling))


def pad_rows(
    rows: Sequence[Sequence[int]], length: int, num_rows: int | None = None
) -> tuple[Int[np.ndarray, "B T"], Int[np.ndarray, " B"]]:
    """Return right-padded rows and their lengths. Rows added to reach `num_rows` have length 0."""
    padded = np.zeros((num_rows or len(rows), length), np.int32)
    lengths = np.zeros(len(padded), np.int32)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
        lengths[index] = len(row)
    return padded, lengths


def pad_to(array: np.ndarray, num_rows: int) -> np.ndarray:
    return np.pad(array, [(0, num_rows - len(array))] + [(0, 0)] * (array.ndim - 1))


def batch_by_length(
    lengths: Sequence[int], mesh: Mesh, get_rows_per_shard: Callable[[int], int] | None = None
) -> Iterator[tuple[list[int], BatchShape]]:
    """Yield each batch's row indices and the shape to pad it to, longest rows first.

    Args:
        lengths: Of this process's rows.
        mesh: The mesh that will run the batches.
        get_rows_per_shard: Maps a padded length to a batch size. By default, a batch has the
            platform's `tokens_per_batch`.
    """
    num_shards, num_tokens = count_local_shards(mesh), get_platform_profile(mesh).tokens_per_batch
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    all_lengths = distributed.all_gather_object([lengths[row] for row in order])
    start, total = 0, max(map(len, all_lengths))
    while start < total:
        longest = max(values[start] for values in all_lengths if start < len(values))
        length = round_to_bucket(longest, steps_per_doubling=4)
        rows_per_shard = get_rows_per_shard(length) if get_rows_per_shard else num_tokens // length
        max_rows = max(1, rows_per_shard) * num_shards
        num_rows = min(max_rows, round_up(round_to_bucket(total - start, smallest=1), num_shards))
        yield order[start : start + max_rows], BatchShape(num_rows, length)
        start += max_rows


def map_by_length(
    run_batch: Callable[[list[int], BatchShape], Sequence[Any] | np.ndarray],
    lengths: Sequence[int],
    mesh: Mesh,
    get_rows_per_shard: Callable[[int], int] | None = None,
) -> list[Any]:
    """Call `run_batch` on each batch of `batch_by_length`; return its rows in input order."""
    results: dict[int, Any] = {}
    for indices, shape in batch_by_length(lengths, mesh, get_rows_per_shard):
        results.update(zip(indices, run_batch(indices, shape), strict=False))
    return [results[index] for index in range(len(lengths))]


def get_decode_rows_per_shard(model: Model, num_tokens: int, memory: int | None = None) -> int:
    """Return the fastest batch size for rows of `num_tokens` whose cache and logits fit `memory`.

    `memory` is a device's, in bytes; by default that of the smallest one present.
    """
    config, profile = model.config, get_platform_profile(model.runtime.mesh)
    memory = memory or min(distributed.all_gather_object(get_device_memory()))
    cache_size = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    cache_bytes = cache_size * num_tokens * jnp.dtype(model.runtime.dtype).itemsize
    # A cache is copied when it is resized, and sampling holds a few copies of the logits.
    max_rows = int(DECODE_MEMORY_FRACTION * memory / (1.5 * cache_bytes + 16 * config.vocab_size))
    is_short = num_tokens <= SHORT_DECODE_TOKENS
    fastest = profile.short_decode_rows if is_short else profile.decode_rows
    return min(fastest, 2 ** (max(1, max_rows).bit_length() - 1))


def make_padded_batches(arrays: Any, mesh: Mesh, batch_size: int) -> Iterator[tuple[int, Any]]:
    """Yield zero-padded batches of one size from a pytree, each with its number of real rows."""
    num_rows = len(jax.tree.leaves(arrays)[0])
    total = distributed.all_reduce_max(num_rows)
    size = min(batch_size, round_to_bucket(total, steps_per_doubling=4, smallest=1))
    size = round_up(size, count_local_shards(mesh))
    for start in range(0, total, size):
        batch = jax.tree.map(lambda x, start=start: pad_to(x[start : start + size], size), arrays)
        yield min(size, max(0, num_rows - start)), batch
