"""Decoding with a KV cache, entirely on the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Key

from nla_jax.arithmetic import ceil_divide, round_up
from nla_jax.inference.sampling import SamplingParams, sample_tokens
from nla_jax.models.attention import KeyValues, concatenate_kv
from nla_jax.models.hooks import ActivationEdit
from nla_jax.models.kv_cache import KVCache
from nla_jax.models.logprobs import gather_logprobs
from nla_jax.models.params import Model
from nla_jax.models.transformer import ForwardOutput, compute_logits, forward
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import count_shards

MAX_SHRINKS = 2  # each halving of the batch compiles the decode step once more
MIN_ROWS_TO_RESIZE = 16  # per shard; below this, a step's cost is reading the weights
REFILL_DIVISOR = 8  # refill when this part of a shard's rows has finished


@struct.dataclass
class Completions:
    tokens: Int[Array, "B T"]  # zero past a row's length
    lengths: Int[Array, " B"]  # including the stop token
    stopped: Bool[Array, " B"]  # false where the maximum length came first
    logprobs: Float[Array, "B T"] | None = None  # as the sampler computed them, if requested

    @property
    def mask(self) -> Bool[Array, "B T"]:
        return jnp.arange(self.tokens.shape[1]) < self.lengths[:, None]

    def to_lists(self) -> list[list[int]]:
        """Return each row's tokens on the host."""
        return [row[:n] for row, n in zip(self.tokens.tolist(), self.lengths.tolist(), strict=True)]


@struct.dataclass
class GenerationRequest:
    """What to sample for each of B rows. A maximum length of 0 marks a padding row."""

    keys: Key[Array, " B"]
    max_lengths: Int[Array, " B"]
    sampling: SamplingParams
    max_new_tokens: int = struct.field(pytree_node=False)  # bounds `max_lengths`
    stop_ids: tuple[int, ...] = struct.field(pytree_node=False)
    return_logprobs: bool = struct.field(pytree_node=False, default=False)
    # Rows decoded at once. The others wait, and replace rows that have finished.
    max_active_rows: int | None = struct.field(pytree_node=False, default=None)


@struct.dataclass
class _Rows:
    """The sampling state of some rows. Every field has them on its first axis."""

    indices: Int[Array, " B"]  # in the request
    keys: Key[Array, " B"]
    max_lengths: Int[Array, " B"]
    next_positions: Int[Array, " B"]
    last_tokens: Int[Array, " B"]
    completions: Completions

    @property
    def is_running(self) -> Bool[Array, " B"]:
        return ~self.completions.stopped & (self.completions.lengths < self.max_lengths)

    def write_to(self, results: Completions) -> Completions:
        return jax.tree.map(lambda x, rows: x.at[self.indices].set(rows), results, self.completions)


class _Batch(NamedTuple):
    rows: _Rows
    cache: KVCache


def generate(
    model: Model,
    tokens: Int[Array, "G T"],
    positions: Int[Array, "G T"],
    request: GenerationRequest,
    prefixes: Sequence[KeyValues] = (),
    edits: Sequence[ActivationEdit] = (),
) -> Completions:
    """Continue each of G prompts B / G times. Call it under `jit`.

    Args:
        model: The model to sample from.
        tokens: The prompts.
        positions: Of `tokens`.
        request: What to sample.
        prefixes: Keys and values that precede the prompts.
        edits: They apply to the prompts only.
    """
    model = model.gather_for_decoding()
    prefill = forward(model, tokens, positions, prefixes=prefixes, edits=edits)
    return decode(model, prefill.key_values, compute_next_logits(model, prefill), request, prefixes)


def compute_next_logits(model: Model, prefill: ForwardOutput) -> Float[Array, "G V"]:
    last_columns = prefill.key_values.positions.argmax(1)[:, None, None]
    return compute_logits(model, jnp.take_along_axis(prefill.hidden, last_columns, axis=1)[:, 0])


def decode(
    model: Model,
    prompts: KeyValues,
    first_logits: Float[Array, "G V"],
    request: GenerationRequest,
    prefixes: Sequence[KeyValues] = (),
) -> Completions:
    """Sample continuations of prompts that have been prefilled.

    Finished rows are replaced while others wait. After that, the batch shrinks whenever half of its
    rows have finished. Neither happens if a prefix serves only some of the rows.
    """
    mesh, num_rows, num_prompts = model.runtime.mesh, len(request.keys), len(first_logits)
    num_shards = (
        count_shards(mesh, "batch") if num_prompts % count_shards(mesh, "batch") == 0 else 1
    )
    group_size = num_rows // num_prompts
    queue = _start_rows(request, jnp.repeat(prompts.positions.max(1) + 1, group_size))
    queue = _append_tokens(mesh, request, queue, jnp.repeat(first_logits, group_size, axis=0))
    if request.max_new_tokens == 1:
        return queue.completions
    if num_rows == num_shards and prefixes:  # nothing to share, and one source takes fewer kernels
        prompts, prefixes = concatenate_kv([*prefixes, prompts], num_rows), ()

    alignment = get_platform_profile(mesh).matmul_alignment
    lengths = [prefix.positions.shape[1] for prefix in prefixes]
    prefixes = [
        x.slice_columns(0, n, round_up(n, alignment))
        for x, n in zip(prefixes, lengths, strict=True)
    ]

    can_move_rows = all(len(prefix.positions) == 1 for prefix in prefixes)
    queue_size = batch_size = num_rows // num_shards  # all sizes below are per shard
    if request.max_active_rows and can_move_rows:
        batch_size = min(queue_size, ceil_divide(request.max_active_rows, num_shards))
    shrunk_sizes = get_shrunk_sizes(batch_size) if can_move_rows else [0]

    def count_running(batch: _Batch) -> Int[Array, " shards"]:
        return batch.rows.is_running.reshape(num_shards, -1).sum(1)

    def needs_refill(num_started: Array, batch: _Batch) -> Bool[Array, ""]:
        has_space = batch_size - count_running(batch) >= ceil_divide(batch_size, REFILL_DIVISOR)
        return (has_space & (num_started < queue_size)).any()

    def needs_full_batch(num_started: Array, batch: _Batch) -> Bool[Array, ""]:
        return (num_started < queue_size).any() | (count_running(batch).max() > shrunk_sizes[0])

    def can_continue(num_started: Array, batch: _Batch) -> Bool[Array, ""]:
        return needs_full_batch(num_started, batch) & ~needs_refill(num_started, batch)

    @jax.named_scope("decode_loop")
    def decode_while(condition: Callable[[_Batch], Array], batch: _Batch) -> _Batch:
        return jax.lax.while_loop(condition, partial(_decode_step, model, prefixes, request), batch)

    def refill_and_decode(state: tuple[Array, _Batch, Completions]) -> tuple[Any, ...]:
        num_started, batch, results = state
        results = batch.rows.write_to(results)
        is_finished = ~batch.rows.is_running.reshape(num_shards, -1)
        indices = num_started[:, None] + jnp.cumsum(is_finished, axis=1) - 1
        is_refilled = is_finished & (indices < queue_size)
        rows = _select_rows(is_refilled.ravel(), _take_rows(queue, indices), batch.rows)
        cache = batch.cache.replace_rows(
            is_refilled.ravel(), _take_kv(prompts, indices // group_size)
        )
        num_started += is_refilled.sum(1)
        batch = decode_while(partial(can_continue, num_started), _Batch(rows, cache))
        return num_started, batch, results

    first_indices = jnp.tile(jnp.arange(batch_size), (num_shards, 1))
    capacities = get_cache_capacities(
        mesh, batch_size, prompts.positions.shape[1], request.max_new_tokens
    )
    cache = KVCache.from_prefill(
        _take_kv(prompts, first_indices // group_size), mesh, capacities[0]
    )
    batch = _Batch(_take_rows(queue, first_indices), cache)
    num_started, results = jnp.full(num_shards, batch_size), queue.completions
    for capacity in capacities[1:]:
        batch = decode_while(
            lambda b: can_continue(num_started, b) & (b.cache.num_written < b.cache.capacity), batch
        )
        batch = _Batch(batch.rows, batch.cache.grow(capacity))
    if batch_size < queue_size:
        _, batch, results = jax.lax.while_loop(
            lambda state: needs_full_batch(*state[:2]),
            refill_and_decode,
            (num_started, batch, results),
        )
    else:
        batch = decode_while(partial(needs_full_batch, num_started), batch)

    for size, next_size in pairwise(shrunk_sizes):
        results = batch.rows.write_to(results)
        indices = jnp.argsort(~batch.rows.is_running.reshape(num_shards, -1), axis=1)[:, :size]
        cache = replace(batch.cache, entries=_take_kv(batch.cache.entries, indices))
        batch = _Batch(_take_rows(batch.rows, indices), cache)
        batch = decode_while(lambda b, limit=next_size: count_running(b).max() > limit, batch)  # type: ignore[misc]
    return batch.rows.write_to(results)


def get_cache_capacities(
    mesh: Mesh, rows_per_shard: int, prompt_length: int, max_new_tokens: int
) -> list[int]:
    """Return the sizes through which the cache grows, so that early steps read fewer slots."""
    profile = get_platform_profile(mesh)
    num_steps = profile.cache_growth_steps if rows_per_shard >= MIN_ROWS_TO_RESIZE else 1
    lengths = (ceil_divide((max_new_tokens - 1) * (n + 1), num_steps) for n in range(num_steps))
    return sorted({round_up(prompt_length + n, profile.matmul_alignment) for n in lengths})


def get_shrunk_sizes(rows_per_shard: int) -> list[int]:
    sizes = [rows_per_shard >> num_halvings for num_halvings in range(MAX_SHRINKS)]
    return [size // 2 for size in sizes if size >= MIN_ROWS_TO_RESIZE] + [0]


def _start_rows(request: GenerationRequest, next_positions: Int[Array, " B"]) -> _Rows:
    zeros = jnp.zeros_like(next_positions)
    tokens = jnp.zeros((len(zeros), request.max_new_tokens), jnp.int32)
    logprobs = jnp.zeros(tokens.shape) if request.return_logprobs else None
    max_lengths = jnp.minimum(request.max_lengths, request.max_new_tokens)
    completions = Completions(tokens, zeros, zeros > 0, logprobs)
    return _Rows(
        jnp.arange(len(zeros)), request.keys, max_lengths, next_positions, zeros, completions
    )


def _append_tokens(
    mesh: Mesh, request: GenerationRequest, rows: _Rows, logits: Float[Array, "B V"]
) -> _Rows:
    old, is_running = rows.completions, rows.is_running
    keys = jax.vmap(jax.random.fold_in)(rows.keys, old.lengths)
    bits_per_pass = get_platform_profile(mesh).threshold_bits_per_pass
    tokens = jnp.where(is_running, sample_tokens(logits, keys, request.sampling, bits_per_pass), 0)
    is_next = is_running[:, None] & (jnp.arange(request.max_new_tokens) == old.lengths[:, None])
    logprobs = old.logprobs
    if logprobs is not None:
        logprobs = jnp.where(is_next, gather_logprobs(logits, tokens)[:, None], logprobs)
    completions = Completions(
        jnp.where(is_next, tokens[:, None], old.tokens),
        old.lengths + is_running,
        old.stopped | (is_running & jnp.isin(tokens, jnp.asarray(request.stop_ids, jnp.int32))),
        logprobs,
    )
    return replace(rows, last_tokens=tokens, completions=completions)


@jax.named_scope("decode_step")
def _decode_step(
    model: Model, prefixes: Sequence[KeyValues], request: GenerationRequest, batch: _Batch
) -> _Batch:
    rows = batch.rows
    tokens, positions = rows.last_tokens[:, None], rows.next_positions[:, None]
    output = forward(model, tokens, positions, prefixes=prefixes, cache=batch.cache)
    assert output.cache is not None
    rows = _append_tokens(
        model.runtime.mesh, request, rows, compute_logits(model, output.hidden[:, 0])
    )
    return _Batch(replace(rows, next_positions=rows.next_positions + 1), output.cache)


def _take_rows(tree: Any, indices: Int[Array, "shards rows"]) -> Any:
    """Index the rows of each shard, so that no row changes device."""

    def take(array: Array) -> Array:
        by_shard = array.reshape(len(indices), -1, *array.shape[1:])
        taken = jax.vmap(lambda shard, rows: shard[rows])(by_shard, indices)
        return rearrange(taken, "shard row ... -> (shard row) ...")

    return jax.tree.map(take, tree)


def _take_kv(entries: KeyValues, indices: Int[Array, "shards rows"]) -> KeyValues:
    keys, values = jax.vmap(_take_rows, (0, None))((entries.keys, entries.values), indices)
    return KeyValues(keys, values, _take_rows(entries.positions, indices))


def _select_rows(condition: Bool[Array, " B"], if_true: _Rows, if_false: _Rows) -> _Rows:
    return jax.tree.map(partial(jax.vmap(jnp.where), condition), if_true, if_false)
