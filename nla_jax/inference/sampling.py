"""Sample the next token, with temperature, top-k, top-p and a random stream per row."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int, Key

from nla_jax.errors import InputError

PROBABILITY_BITS = 30  # floats from 0 to 1 order as these low bits do
NUM_BLOCKS = 64  # real vocabularies divide by it, so each block lies on one device


@struct.dataclass
class SamplingParams:
    """Temperature 0 is greedy; top-k 0 and top-p 1 are off. None of them recompiles."""

    temperature: Float[ArrayLike, ""]
    top_k: Int[ArrayLike, ""]
    top_p: Float[ArrayLike, ""]

    @classmethod
    def create(
        cls, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0
    ) -> "SamplingParams":
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {temperature}")
        if top_k < 0:
            raise InputError(f"top_k must be 0 (off) or more, not {top_k}")
        if not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p}")
        return cls(np.float32(temperature), np.int32(top_k), np.float32(top_p))


def make_row_seeds(
    seed: int | Sequence[int], num_rows: int, first_row: int = 0
) -> Int[np.ndarray, "B 2"]:
    """Identify each row's random stream, by its own seed or by one seed and its row index.

    Raises:
        InputError: If a seed is not a 32-bit unsigned integer, or there is not one for each row.
    """
    seeds = np.asarray(seed, None if np.size(seed) else int)
    if seeds.dtype.kind not in "iu" or ((seeds < 0) | (seeds >= 2**32)).any():
        raise InputError(f"seed must be an integer from 0 to 2**32 - 1, got {seed!r:.80}")
    if seeds.shape not in ((), (num_rows,)):
        raise InputError(f"there are {seeds.size} seeds for {num_rows} rows")
    indices = np.zeros(num_rows, int) if seeds.ndim else first_row + np.arange(num_rows)
    return np.stack([np.broadcast_to(seeds, num_rows), indices], axis=1).astype(np.uint32)


def make_row_keys(seeds: Int[Array, "B 2"]) -> Key[Array, " B"]:
    """Derive keys that depend on `seeds` alone, not on the batch or the device."""
    return jax.vmap(lambda pair: jax.random.fold_in(jax.random.key(pair[0]), pair[1]))(seeds)


@jax.named_scope("sample_tokens")
def sample_tokens(
    logits: Float[Array, "B V"],
    keys: Key[Array, " B"],
    sampling: SamplingParams,
    bits_per_pass: int = 1,
) -> Int[Array, " B"]:
    """Sample one token for each row. `bits_per_pass` is passed to `apply_top_k_top_p`."""

    def sample(is_filtered: bool) -> Array:
        scaled = logits / sampling.temperature
        if is_filtered:
            scaled = apply_top_k_top_p(scaled, sampling, bits_per_pass)
        return jax.vmap(_sample_categorical)(scaled, keys)

    is_filtered = jnp.greater(sampling.top_k, 0) | jnp.less(sampling.top_p, 1)
    mode = jnp.where(jnp.greater(sampling.temperature, 0), 1 + is_filtered, 0)
    return jax.lax.switch(
        mode, [lambda: _argmax(logits), lambda: sample(False), lambda: sample(True)]
    )


def apply_top_k_top_p(
    logits: Float[Array, "B V"], sampling: SamplingParams, bits_per_pass: int = 1
) -> Float[Array, "B V"]:
    """Keep the k likeliest tokens, then the fewest of those that hold p of their probability.

    Each filter that is on finds its threshold by radix search instead of sorting, and fixes
    `bits_per_pass` of its bits in each pass over the vocabulary.
    """
    exp_logits = jnp.exp(logits - logits.max(-1, keepdims=True))
    bits = jax.lax.bitcast_convert_type(exp_logits, jnp.int32)

    def find_threshold(is_on: Array, weights: Array, required: ArrayLike) -> Int[Array, "B 1"]:
        """Find the largest threshold at or above which `weights` sum to `required`."""

        def refine(index: Array, threshold: Array) -> Array:
            shift = PROBABILITY_BITS - (index + 1) * bits_per_pass
            sums = (
                jnp.where(bits >= threshold | (digit << shift), weights, 0).sum(-1, keepdims=True)
                for digit in range(1, 2**bits_per_pass)
            )
            return threshold | (sum(jnp.int32(total >= required) for total in sums) << shift)

        num_passes = jnp.where(is_on, PROBABILITY_BITS // bits_per_pass, 0)
        return jax.lax.fori_loop(0, num_passes, refine, jnp.zeros_like(bits[:, :1]))

    threshold = find_threshold(jnp.greater(sampling.top_k, 0), jnp.float32(1), sampling.top_k)
    kept = jnp.where(bits >= threshold, exp_logits, 0)
    required = sampling.top_p * kept.sum(-1, keepdims=True)
    threshold = jnp.maximum(
        threshold, find_threshold(jnp.less(sampling.top_p, 1), exp_logits, required)
    )
    return jnp.where(bits >= threshold, logits, -jnp.inf)


def _split_blocks(logits: Float[Array, "*B V"]) -> Float[Array, "*B blocks size"]:
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -logits.shape[-1] % NUM_BLOCKS)]
    padded = jnp.pad(logits, padding, constant_values=-jnp.inf)
    return padded.reshape(*logits.shape[:-1], NUM_BLOCKS, -1)


def _argmax(logits: Float[Array, "B V"]) -> Int[Array, " B"]:
    # A maximum vectorizes and an argmax does not, so the argmax reads only one block.
    blocks = _split_blocks(logits)
    block_indices = blocks.max(-1).argmax(-1)
    offsets = jnp.take_along_axis(blocks, block_indices[:, None, None], axis=1)[:, 0].argmax(-1)
    return block_indices * blocks.shape[-1] + offsets


def _sample_categorical(logits: Float[Array, " V"], key: Key[Array, ""]) -> Int[Array, ""]:
    """Sample a block of the vocabulary, then a token in it: exact, with few random numbers."""
    blocks = _split_blocks(logits)
    block_key, token_key = jax.random.split(key)
    index = jax.random.categorical(block_key, jnp.log(jnp.exp(blocks - logits.max()).sum(-1)))
    return index * blocks.shape[-1] + jax.random.categorical(token_key, blocks[index])
