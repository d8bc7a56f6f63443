"""Per-token log-probabilities, computed without holding the logits of a whole batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from nla_jax.arithmetic import ceil_divide
from nla_jax.models.matmul import einsum_with_dtype
from nla_jax.models.params import Model
from nla_jax.models.transformer import MASKED_LOGIT, apply_final_norm, compute_logits
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import AnyMesh, count_shards


def get_rows_per_logit_chunk(mesh: AnyMesh, vocab_size: int) -> int:
    """Return how many tokens' logits a data shard holds at once."""
    profile = get_platform_profile(mesh)
    num_rows = profile.logits_per_chunk * mesh.shape["tensor"] // vocab_size
    return max(num_rows, profile.min_rows_per_logit_chunk)


def map_sequence_chunks(model: Model, function: Callable[..., Any], *arrays: Array) -> Any:
    """Apply a function that computes logits to `[B, T, ...]` arrays, in rematerialized chunks.

    The chunks run along the sequence axis, because the batch axis is sharded.
    """
    mesh = model.runtime.mesh
    batch_size, length = arrays[0].shape[:2]
    chunk_size = get_rows_per_logit_chunk(mesh, model.config.vocab_size)
    num_chunks = min(
        length, ceil_divide(batch_size * length, chunk_size * count_shards(mesh, "batch"))
    )
    if num_chunks == 1:
        return function(*arrays)

    def split(array: Array) -> Array:
        padding = [(0, 0), (0, -length % num_chunks)] + [(0, 0)] * (array.ndim - 2)
        return rearrange(jnp.pad(array, padding, "edge"), "b (c t) ... -> c b t ...", c=num_chunks)

    results = jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk)), tuple(map(split, arrays)))
    return jax.tree.map(lambda x: rearrange(x, "c b t ... -> b (c t) ...")[:, :length], results)


@jax.custom_vjp
def gather_logprobs(logits: Float[Array, "*B V"], tokens: Int[Array, " *B"]) -> Float[Array, " *B"]:
    """Compute the log-probability of `tokens` under `logits`."""
    return _gather_logprobs_forward(logits, tokens)[0]


def _gather_logprobs_forward(
    logits: Float[Array, "*B V"], tokens: Int[Array, " *B"]
) -> tuple[Float[Array, " *B"], tuple[Array, ...]]:
    max_logit = logits.max(-1, keepdims=True)
    # The select changes no value. It keeps the CPU from a slow kernel that allocates its output.
    exp_logits = jnp.where(logits < MASKED_LOGIT / 10, 0, jnp.exp(logits - max_logit))
    normalizer = max_logit + jnp.log(exp_logits.sum(-1, keepdims=True))
    target_logits = jnp.take_along_axis(logits, tokens[..., None], axis=-1)
    return (target_logits - normalizer)[..., 0], (logits, tokens, normalizer)


def _gather_logprobs_backward(
    residuals: tuple[Array, ...], cotangent: Float[Array, " *B"]
) -> tuple[Array, None]:
    logits, tokens, normalizer = residuals
    is_target = jnp.arange(logits.shape[-1]) == tokens[..., None]
    return (is_target - jnp.exp(logits - normalizer)) * cotangent[..., None], None


gather_logprobs.defvjp(_gather_logprobs_forward, _gather_logprobs_backward)


@jax.custom_vjp
def compute_token_logprobs(
    model: Model, hidden: Float[Array, "B T D"], tokens: Int[Array, "B T"]
) -> Float[Array, "B T"]:
    """Compute the log-probability of each token from the hidden state that predicts it."""
    return _compute_chunked_logprobs(model, hidden, tokens)


def _compute_chunked_logprobs(
    model: Model, hidden: Float[Array, "B T D"], tokens: Int[Array, "B T"]
) -> Float[Array, "B T"]:
    model = model.with_head_gathered()
    return map_sequence_chunks(
        model, lambda h, ids: gather_logprobs(compute_logits(model, h), ids), hidden, tokens
    )


def _token_logprobs_forward(
    model: Model, hidden: Float[Array, "B T D"], tokens: Int[Array, "B T"]
) -> tuple[Float[Array, "B T"], tuple[Any, ...]]:
    """A log-probability depends on one state, so its gradient is taken while its logits exist."""
    gathered = model.with_head_gathered()

    def compute_chunk(states: Array, ids: Array) -> tuple[Array, Array]:
        logprobs, pullback = jax.vjp(
            lambda h: gather_logprobs(compute_logits(gathered, h), ids), states
        )
        return logprobs, pullback(jnp.ones_like(logprobs))[0]

    logprobs, gradients = map_sequence_chunks(gathered, compute_chunk, hidden, tokens)
    return logprobs, (model, hidden, tokens, gradients)


def _token_logprobs_backward(
    residuals: tuple[Any, ...], cotangent: Float[Array, "B T"]
) -> tuple[Model, Float[Array, "B T D"], None]:
    """The logits are recomputed only if the output layer trains; otherwise that is dead code."""
    model, hidden, tokens, gradients = residuals
    _, pullback = jax.vjp(lambda m: _compute_chunked_logprobs(m, hidden, tokens), model)
    return pullback(cotangent)[0], gradients * cotangent[..., None], None


compute_token_logprobs.defvjp(_token_logprobs_forward, _token_logprobs_backward)


def compute_logprobs_with_repeat_margin(
    model: Model,
    hidden: Float[Array, "B T D"],
    tokens: Int[Array, "B T"],
    offsets: Int[Array, "B T"],
    margin: float,
) -> Float[Array, "B T"]:
    """Compute log-probabilities with `margin` added to the logits of incorrect earlier tokens.

    Args:
        model: Gives the output layer.
        hidden: The state that predicts each token.
        tokens: The targets.
        offsets: Each target's index in its response; negative outside responses.
        margin: In nats.
    """
    logprobs = compute_token_logprobs(model, hidden, tokens)
    if not margin:
        return logprobs
    embeddings = model.with_head_gathered().params[model.head_name][tokens]
    logits = einsum_with_dtype(
        "btd,bsd->bts", apply_final_norm(model, hidden), embeddings, model.runtime.dtype
    )
    normalizer = jnp.diagonal(logits, axis1=1, axis2=2) - logprobs
    columns = jnp.arange(tokens.shape[1])
    distance = columns[:, None] - columns
    is_earlier = (distance > 0) & (distance <= offsets[..., None])
    is_same = tokens[..., None] == tokens[:, None]
    is_first = ~(is_same & is_earlier).any(-1)
    is_penalized = is_earlier & ~is_same & is_first[:, None]
    probabilities = jnp.where(is_penalized, jnp.exp(logits - normalizer[..., None]), 0)
    return logprobs - jnp.log1p(jnp.expm1(margin) * probabilities.sum(-1))
