"""Attention of a continuation over its own keys and over those of shared prefixes."""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import struct
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from nla_jax.arithmetic import ceil_divide
from nla_jax.models.config import RopeConfig
from nla_jax.models.hooks import PAD_POSITION
from nla_jax.models.matmul import apply_cpu_fusion_barrier, einsum_with_dtype

REMAT_SAVE_NAME = "saved"  # marks what the backward pass keeps unless it rematerializes
MANY_QUERIES = 32  # per row; from here on, a copy of the keys and values is small beside the scores
NO_WINDOW = 2**30
QUERY_CHUNK = 512  # bounds the scores held at once, so that memory is linear in sequence length
MASKED_SCORE = -1e30


@struct.dataclass
class KeyValues:
    """Keys and values of G sequences. Each run of B / G consecutive rows attends to one of them.

    With G = 1 this is a prefix stored once for the whole batch; with G = B, a KV cache.
    """

    keys: Float[Array, "*L G K H S"]
    values: Float[Array, "*L G K S H"]
    positions: Int[Array, "G S"]

    def slice_columns(self, start: int, stop: int, min_length: int = 0) -> "KeyValues":
        """Slice each sequence, and pad it on the left to `min_length`."""

        def slice_array(array: Array, axis: int, pad_value: int = 0) -> Array:
            padding = [(0, 0)] * array.ndim
            padding[axis] = (max(0, min_length - (stop - start)), 0)
            sliced = jax.lax.slice_in_dim(array, start, stop, axis=axis)
            return jnp.pad(sliced, padding, constant_values=pad_value)

        return KeyValues(
            slice_array(self.keys, -1),
            slice_array(self.values, -2),
            slice_array(self.positions, -1, PAD_POSITION),
        )


class Branches(NamedTuple):
    """Where each query's sequence lies, in rows that hold several sequences."""

    positions: Int[Array, "B T"]  # at which the sequence leaves the prefixes
    columns: Int[Array, "B T"]  # of the query in its row


def concatenate_kv(sources: Sequence[KeyValues], num_rows: int) -> KeyValues:
    """Join `sources` into one, with a copy of each shared sequence for every row."""

    def concatenate(arrays: list[Array], row_axis: int, axis: int) -> Array:
        copies = [jnp.repeat(x, num_rows // x.shape[row_axis], axis=row_axis) for x in arrays]
        return jnp.concatenate(list(map(apply_cpu_fusion_barrier, copies)), axis)

    return KeyValues(
        concatenate([source.keys for source in sources], -4, -1),
        concatenate([source.values for source in sources], -4, -2),
        concatenate([source.positions for source in sources], 0, 1),
    )


def compute_rope_table(
    positions: Int[Array, "B T"], rope: RopeConfig, head_dim: int
) -> Float[Array, "B T 2 H"]:
    """Compute RoPE's cosines and signed sines, which pair dimension i with i + H / 2."""
    frequencies = rope.compute_frequencies(head_dim)
    angles = positions[..., None] * np.concatenate([-frequencies, frequencies])
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=-2) * rope.attention_factor


def apply_rope(
    heads: Float[Array, "B T N H"], table: Float[Array, "B T 2 H"]
) -> Float[Array, "B T N H"]:
    swapped = jnp.roll(heads, heads.shape[-1] // 2, axis=-1)
    return heads * table[:, :, :1] + swapped * table[:, :, 1:]


def make_attention_masks(
    positions: Int[Array, "B T"],
    sources: Sequence[KeyValues],
    window: Int[ArrayLike, ""],
    branches: Branches | None = None,
) -> list[Bool[Array, "B T S"]]:
    """Return, for each source, the keys that each query attends to.

    With `branches`, a query sees the earlier sources only before its branch position, and only its
    own sequence of the last source.
    """
    masks = []
    for index, source in enumerate(sources):
        key_positions = jnp.repeat(source.positions, len(positions) // len(source.positions), 0)
        distance = positions[:, :, None] - key_positions[:, None]
        mask = (key_positions[:, None] != PAD_POSITION) & (distance >= 0) & (distance < window)
        if branches is not None and index == len(sources) - 1:
            # The tokens of one sequence have the same difference between column and position.
            key_shifts = jnp.arange(key_positions.shape[1]) - key_positions
            mask &= key_shifts[:, None] == (branches.columns - positions)[..., None]
        elif branches is not None:
            mask &= key_positions[:, None] < branches.positions[..., None]
        masks.append(mask)
    return masks


def compute_attention(
    queries: Float[Array, "B T N H"],
    positions: Int[Array, "B T"],
    sources: Sequence[KeyValues],
    window: Int[ArrayLike, ""],
    dtype: str,
    branches: Branches | None = None,
) -> Float[Array, "B T N H"]:
    """Compute causal attention over all `sources` under one softmax.

    The rows that share a source are folded into its query axis, so it is not copied per row and its
    gradient is the sum over them.

    Args:
        queries: Already scaled.
        positions: Of the queries.
        sources: The prefixes, then the row's own keys and values.
        window: The sliding window's size, or `NO_WINDOW`.
        dtype: The compute dtype.
        branches: For rows that hold several sequences.
    """
    if positions.shape[1] > QUERY_CHUNK:
        return _compute_attention_in_chunks(queries, positions, sources, window, dtype, branches)
    masks = make_attention_masks(positions, sources, window, branches)
    grouped = rearrange(queries, "b t (k n) h -> b k n t h", k=sources[0].keys.shape[1])
    output = _attention(dtype, branches is not None, grouped, list(sources), masks)
    return rearrange(output, "b k n t h -> b t (k n) h")


Masks = list[Bool[Array, "B T S"]]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attention(
    dtype: str,
    is_packed: bool,
    queries: Float[Array, "B K n T H"],
    sources: list[KeyValues],
    masks: Masks,
) -> Float[Array, "B K n T H"]:
    if is_packed and queries.shape[3] >= MANY_QUERIES:  # faster, but only without gradients
        sources = [concatenate_kv(sources, len(queries))]
        masks = [jnp.concatenate(masks, axis=-1)]
    if len(sources) == 1 and queries.shape[3] == 1:  # a plain softmax is one kernel
        weights = jax.nn.softmax(_compute_scores(dtype, queries, sources[0].keys, masks[0]))
        output = _multiply_folded("gkqs,gksh->gkqh", dtype, weights, sources[0].values)
        return _unfold(output).astype(dtype)
    return _attention_forward(dtype, is_packed, queries, sources, masks)[0]


def _attention_forward(
    dtype: str,
    _is_packed: bool,
    queries: Float[Array, "B K n T H"],
    sources: list[KeyValues],
    masks: Masks,
) -> tuple[Float[Array, "B K n T H"], tuple[Any, ...]]:
    """The scores are the largest arrays here, so they stay folded."""
    scores = [
        _compute_scores(dtype, queries, source.keys, mask)
        for source, mask in zip(sources, masks, strict=True)
    ]
    max_score = reduce(jnp.maximum, (_unfold(x.max(-1, keepdims=True)) for x in scores))
    max_score = checkpoint_name(max_score, REMAT_SAVE_NAME)
    weights = [jnp.exp(x - _fold(max_score, len(x))) for x in scores]

    def sum_weighted(values: Iterable[Array]) -> Array:
        terms = map(partial(_multiply_folded, "gkqs,gksh->gkqh", dtype), weights, values)
        return reduce(jnp.add, map(_unfold, terms))

    if queries.shape[3] >= MANY_QUERIES:  # columns of ones save a pass; 8 keep a GPU aligned
        padding = [(0, 0)] * 3 + [(0, 8)]
        sums = sum_weighted(jnp.pad(x.values, padding, constant_values=1) for x in sources)
        sums, normalizer = sums[..., :-8], sums[..., -1:]
    else:
        sums = sum_weighted(source.values for source in sources)
        normalizer = reduce(jnp.add, (_unfold(x.sum(-1, keepdims=True)) for x in weights))
    normalizer = checkpoint_name(normalizer, REMAT_SAVE_NAME)
    output = checkpoint_name((sums / normalizer).astype(dtype), REMAT_SAVE_NAME)
    return output, (queries, sources, masks, max_score, normalizer, output)


def _attention_backward(
    dtype: str, _is_packed: bool, residuals: tuple[Any, ...], cotangent: Float[Array, "B K n T H"]
) -> tuple[Float[Array, "B K n T H"], list[KeyValues], None]:
    """As in flash attention, recompute the weights from the saved softmax statistics."""
    queries, sources, masks, max_score, normalizer, output = residuals
    cotangent = cotangent / normalizer
    mean = jnp.sum(cotangent * output, axis=-1, keepdims=True)
    query_gradients, source_gradients = [], []
    for source, mask in zip(sources, masks, strict=True):
        keys, values = source.keys, source.values
        fold = partial(_fold, num_groups=len(keys))
        weights = jnp.exp(_compute_scores(dtype, queries, keys, mask) - fold(max_score))
        weight_gradient = _multiply_folded("gkqh,gksh->gkqs", dtype, fold(cotangent), values)
        score_gradient = weights * (weight_gradient - fold(mean))
        query_gradients.append(
            _unfold(_multiply_folded("gkqs,gkhs->gkqh", dtype, score_gradient, keys))
        )
        key_gradient = einsum_with_dtype(
            "gkqh,gkqs->gkhs", _flatten(fold(queries)), _flatten(score_gradient), dtype
        )
        value_gradient = einsum_with_dtype(
            "gkqh,gkqs->gksh", _flatten(fold(cotangent)), _flatten(weights), dtype
        )
        source_gradients.append(
            KeyValues(key_gradient.astype(keys.dtype), value_gradient.astype(values.dtype), None)  # type: ignore[arg-type]
        )
    return reduce(jnp.add, query_gradients), source_gradients, None


_attention.defvjp(_attention_forward, _attention_backward)


def _compute_scores(
    dtype: str,
    queries: Float[Array, "B K n T H"],
    keys: Float[Array, "G K H S"],
    mask: Bool[Array, "B T S"],
) -> Float[Array, "G K r n T S"]:
    scores = _multiply_folded("gkqh,gkhs->gkqs", dtype, _fold(queries, len(keys)), keys)
    fold_mask = partial(rearrange, pattern="(g r) t s -> g 1 r 1 t s", g=len(keys))
    # A CPU adds a precomputed bias fastest. cuBLAS would fuse the sum, and then copy the keys.
    return jax.lax.platform_dependent(
        cpu=lambda: (
            scores + fold_mask(apply_cpu_fusion_barrier(jnp.where(mask, 0.0, MASKED_SCORE)))
        ),
        default=lambda: jnp.where(fold_mask(mask), scores, MASKED_SCORE),
    )


def _fold(array: Float[Array, "B K n T X"], num_groups: int) -> Float[Array, "G K r n T X"]:
    return rearrange(array, "(g r) k n t x -> g k r n t x", g=num_groups)


def _unfold(array: Float[Array, "G K r n T X"]) -> Float[Array, "B K n T X"]:
    return rearrange(array, "g k r n t x -> (g r) k n t x")


def _flatten(folded: Float[Array, "G K r n T X"]) -> Float[Array, "G K Q X"]:
    """The rows are the major axis, so that they stay sharded."""
    return rearrange(folded, "g k r n t x -> g k (r n t) x")


def _multiply_folded(
    equation: str, dtype: str, folded: Float[Array, "G K r n T X"], shared: Array
) -> Float[Array, "G K r n T Y"]:
    output = einsum_with_dtype(equation, _flatten(folded), shared, dtype)
    return output.reshape(*folded.shape[:-1], -1)


def _compute_attention_in_chunks(
    queries: Float[Array, "B T N H"],
    positions: Int[Array, "B T"],
    sources: Sequence[KeyValues],
    window: Int[ArrayLike, ""],
    dtype: str,
    branches: Branches | None,
) -> Float[Array, "B T N H"]:
    length = positions.shape[1]
    num_chunks = ceil_divide(length, QUERY_CHUNK)

    def split(array: Array) -> Array:
        padding = [(0, 0), (0, -length % num_chunks)] + [(0, 0)] * (array.ndim - 2)
        return rearrange(jnp.pad(array, padding), "b (c t) ... -> c b t ...", c=num_chunks)

    def attend_chunk(chunk: tuple[Array, Array, Branches | None]) -> Array:
        return compute_attention(chunk[0], chunk[1], sources, window, dtype, chunk[2])

    chunks = jax.tree.map(split, (queries, positions, branches))
    output = jax.lax.map(jax.checkpoint(attend_chunk), chunks)
    return rearrange(output, "c b t n h -> b (c t) n h")[:, :length]
