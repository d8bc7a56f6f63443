"""Generate continuations of plain prompts."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from jaxtyping import Array, Int

from nla_jax.inference.batching import BatchShape, map_by_length, pad_rows, pad_to, round_to_bucket
from nla_jax.inference.generation import Completions, GenerationRequest, generate
from nla_jax.inference.sampling import SamplingParams, make_row_keys
from nla_jax.models.params import Model
from nla_jax.models.transformer import make_position_ids
from nla_jax.runtime.platform import JitFunction, get_platform_profile
from nla_jax.runtime.sharding import get_local_rows, shard_batch

CACHE_TOKENS_PER_SHARD = 2**15
PREFILL_BOUND_RATIO = 16  # prompt tokens per new token, above which the prefill dominates


def complete_prompts(
    model: Model,
    prompts: Sequence[Sequence[int]],
    seeds: Int[np.ndarray, "B 2"],
    max_new_tokens: int,
    stop_ids: Sequence[int],
    sampling: SamplingParams,
) -> list[list[int]]:
    """Sample a continuation of each prompt.

    Args:
        model: The model to sample from.
        prompts: This process's token ids.
        seeds: From `make_row_seeds`.
        max_new_tokens: For each prompt.
        stop_ids: Tokens that end a row.
        sampling: Temperature and filters.

    Returns:
        Each prompt's new tokens, including any stop token.
    """
    mesh = model.runtime.mesh
    profile = get_platform_profile(mesh)

    def get_rows_per_shard(length: int) -> int:
        # Where the prefill dominates, small batches waste less on padding.
        is_prefill_bound = length > PREFILL_BOUND_RATIO * max_new_tokens
        num_tokens = 4 * profile.tokens_per_batch if is_prefill_bound else CACHE_TOKENS_PER_SHARD
        return min(profile.decode_rows, num_tokens // (round_to_bucket(length) + max_new_tokens))

    def run_batch(indices: list[int], shape: BatchShape) -> list[list[int]]:
        rows = [prompts[index] for index in indices]
        tokens, lengths = pad_rows(rows, round_to_bucket(shape.length), shape.num_rows)
        batch = shard_batch((tokens, lengths, pad_to(seeds[indices], shape.num_rows)), mesh)
        completions = _complete_step(model, tuple(stop_ids), max_new_tokens, sampling, *batch)
        return get_local_rows(completions, mesh).to_lists()

    return map_by_length(run_batch, list(map(len, prompts)), mesh, get_rows_per_shard)


@partial(JitFunction, static_argnums=(1, 2))
def _complete_step(
    model: Model,
    stop_ids: tuple[int, ...],
    max_new_tokens: int,
    sampling: SamplingParams,
    tokens: Int[Array, "B T"],
    lengths: Int[Array, " B"],
    seeds: Int[Array, "B 2"],
) -> Completions:
    max_lengths = (lengths > 0) * max_new_tokens
    request = GenerationRequest(
        make_row_keys(seeds), max_lengths, sampling, max_new_tokens, stop_ids
    )
    return generate(model, tokens, make_position_ids(lengths, tokens.shape[1]), request)
