"""Process a batch in micro-batches inside one program. No row changes device."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.sharding import Mesh
from jaxtyping import Array, Float

from nla_jax.models.attention import KeyValues
from nla_jax.models.params import Params, get_param_axes
from nla_jax.models.sequence_packing import PackedRows, PackedSequences
from nla_jax.runtime.sharding import constrain_sharding, count_shards

Prefixes = tuple[KeyValues, ...]
LossFunction = Callable[[Params, Prefixes, PackedRows], tuple[Float[Array, ""], Any]]


def accumulate_gradients(
    compute_loss: LossFunction,
    encode_prefixes: Callable[[Params], Prefixes],
    params: Params,
    sequences: PackedSequences,
) -> tuple[Float[Array, ""], Any, Params]:
    """Sum a loss and its gradient over as many micro-batches as the sequences fill.

    The prefixes run forward once before the loop, and backward once after it.

    Args:
        compute_loss: Gives a micro-batch's part of the loss, and a pytree of outputs to sum.
        encode_prefixes: Computes the keys and values that all sequences attend to.
        params: The parameters to differentiate.
        sequences: The packed batch.

    Returns:
        The loss, the summed outputs and the gradients.
    """

    def encode_arrays(params: Params) -> tuple[list[tuple[Array, Array]], Prefixes]:
        prefixes = encode_prefixes(params)
        return [(prefix.keys, prefix.values) for prefix in prefixes], prefixes

    prefix_arrays, prefix_pullback, prefixes = jax.vjp(encode_arrays, params, has_aux=True)

    def compute_microbatch(index: Array | int) -> Any:
        def compute(params: Params, arrays: list[tuple[Array, Array]]) -> tuple[Array, Any]:
            pairs = zip(prefixes, arrays, strict=True)
            restored = tuple(replace(x, keys=keys, values=values) for x, (keys, values) in pairs)
            return compute_loss(params, restored, sequences.get_microbatch(index))

        differentiate = jax.value_and_grad(compute, (0, 1), has_aux=True)
        outputs, (gradients, cotangents) = differentiate(params, prefix_arrays)
        cotangents = jax.tree.map(jnp.float32, cotangents)
        return outputs, shard_gradients(gradients, sequences.mesh), cotangents

    if sequences.is_single_microbatch:
        totals = compute_microbatch(0)
    else:
        traced = jax.jit(compute_microbatch)  # so that it is traced only once
        shapes = jax.eval_shape(traced, jnp.int32(0))
        with jax.named_scope("microbatch_loop"):
            totals = jax.lax.fori_loop(
                jnp.int32(0),
                sequences.num_microbatches,
                lambda index, totals: jax.tree.map(jnp.add, totals, traced(index)),
                jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes),
            )
    (loss, outputs), gradients, cotangents = totals
    cotangents = jax.tree.map(lambda x, primal: x.astype(primal.dtype), cotangents, prefix_arrays)
    gradients = jax.tree.map(jnp.add, gradients, *prefix_pullback(cotangents))
    return loss, outputs, shard_gradients(gradients, sequences.mesh)


def map_microbatches(function: Callable[[Any], Any], batch: Any, count: int, mesh: Mesh) -> Any:
    """Apply `function` to `count` equal parts of each shard's rows, and join the results."""
    if count == 1:
        return function(batch)
    num_shards = count_shards(mesh, "batch")

    def split(array: Array) -> Array:
        parts = rearrange(array, "(s m r) ... -> m (s r) ...", s=num_shards, m=count)
        return constrain_sharding(parts, mesh, None, "batch")

    def join(array: Array) -> Array:
        rows = rearrange(array, "m (s r) ... -> (s m r) ...", s=num_shards)
        return constrain_sharding(rows, mesh, "batch")

    return jax.tree.map(join, jax.lax.map(function, jax.tree.map(split, batch)))


def shard_gradients(gradients: Params, mesh: Mesh) -> Params:
    """Shard gradients as their parameters are, so that no device sums a whole gradient."""
    return {
        name: constrain_sharding(value, mesh, *get_param_axes(name))
        for name, value in gradients.items()
    }
