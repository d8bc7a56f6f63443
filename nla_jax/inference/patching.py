"""Greedy continuations of prompts whose residual stream is overwritten at some positions.

A patch changes nothing below its layer or before its first position. So a prompt runs once, and
each of its patches costs only the blocks above that layer, on the tokens from that position on.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import struct
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from nla_jax.arithmetic import ceil_divide
from nla_jax.inference.batching import (
    BatchShape,
    batch_by_length,
    get_decode_rows_per_shard,
    map_by_length,
    round_to_bucket,
)
from nla_jax.inference.generation import Completions, GenerationRequest, compute_next_logits, decode
from nla_jax.inference.sampling import SamplingParams, make_row_keys
from nla_jax.models.attention import KeyValues
from nla_jax.models.hooks import PAD_POSITION, ActivationCapture, ActivationEdit
from nla_jax.models.params import Model
from nla_jax.models.transformer import CachedActivations, forward
from nla_jax.runtime.platform import JitFunction, get_platform_profile
from nla_jax.runtime.sharding import get_local_rows, replicate, shard_batch


@dataclass(frozen=True)
class Patch:
    """`vectors` replace the output of block `layer`. Negative `positions` count from the end.

    With `norm_matched`, each takes the norm of what it replaces. A patch may have no positions.
    """

    layer: int
    positions: Sequence[int] = ()
    vectors: Float[np.ndarray, "P D"] | None = None
    norm_matched: bool = True


@dataclass(frozen=True)
class PatchResult:
    prompt: int  # index
    patch: int  # index among the prompt's patches
    token_ids: list[int]  # including any stop token
    logits: Float[np.ndarray, " V"]  # of the first new token


@struct.dataclass
class CleanPass:
    """An unpatched pass over left-padded prompts, split before their last W tokens."""

    prefixes: tuple[KeyValues, ...]
    suffix: KeyValues
    hidden_states: Float[Array, "G layers W D"]


@struct.dataclass
class PatchBatch:
    """C patches for each of G prompts, all at one layer."""

    vectors: Float[ArrayLike, "G C W D"]
    is_unscaled: Bool[ArrayLike, "G C W"]
    is_norm_matched: Bool[ArrayLike, "G C W"]
    max_lengths: Int[ArrayLike, "G C"]


def run_patched(
    model: Model,
    prompts: Sequence[Sequence[int]],
    patches: Sequence[Sequence[Patch]],
    max_new_tokens: int,
    stop_ids: Sequence[int] = (),
) -> Iterator[PatchResult]:
    """Continue each prompt under each of its patches.

    Args:
        model: The model to run.
        prompts: Token ids. All processes must pass the same.
        patches: For each prompt.
        max_new_tokens: Of each continuation.
        stop_ids: Tokens that end a continuation.

    Yields:
        One result for each patch, in no fixed order.
    """
    if not any(patches):
        return
    mesh = model.runtime.mesh
    layers = sorted({patch.layer for group in patches for patch in group})
    num_slots = max(sum(p.layer == layer for p in group) for group in patches for layer in layers)
    distances_from_end = (
        len(ids) - position % len(ids)
        for ids, group in zip(prompts, patches, strict=True)
        for patch in group
        for position in patch.positions
    )
    max_suffix_length = round_to_bucket(max(distances_from_end, default=1), smallest=1)

    def get_rows_per_shard(length: int) -> int:
        suffix_length = min(length, max_suffix_length)
        decode_rows = get_decode_rows_per_shard(model, suffix_length + max_new_tokens)
        num_tokens = get_platform_profile(mesh).tokens_per_patch_batch
        return min(
            ceil_divide(decode_rows, num_slots), num_tokens // (length + num_slots * suffix_length)
        )

    for indices, shape in batch_by_length(list(map(len, prompts)), mesh, get_rows_per_shard):
        suffix_length = min(shape.length, max_suffix_length)
        clean = _run_clean_pass(model, [prompts[i] for i in indices], shape, layers, suffix_length)
        for layer_index, layer in enumerate(layers):
            is_patched = np.zeros((2, shape.num_rows, num_slots, suffix_length), bool)
            vectors = np.zeros((*is_patched.shape[1:], model.config.hidden_size), np.float32)
            max_lengths = np.zeros((shape.num_rows, num_slots), np.int32)
            sources = {}  # by row of the flattened batch
            for row, prompt_index in enumerate(indices):
                length = len(prompts[prompt_index])
                at_layer = ((i, p) for i, p in enumerate(patches[prompt_index]) if p.layer == layer)
                for slot, (patch_index, patch) in enumerate(at_layer):
                    sources[row * num_slots + slot] = (prompt_index, patch_index)
                    max_lengths[row, slot] = max_new_tokens
                    if len(patch.positions):
                        columns = np.mod(patch.positions, length) - length
                        vectors[row, slot, columns] = patch.vectors
                        is_patched[int(patch.norm_matched), row, slot, columns] = True
            batch = shard_batch(
                PatchBatch(vectors, is_patched[0], is_patched[1], max_lengths), mesh
            )
            layer_ids = replicate((np.int32(layer_index), np.int32(layer)), mesh)
            outputs = _patch_step(model, max_new_tokens, tuple(stop_ids), clean, *layer_ids, batch)
            completions, logits = get_local_rows(outputs, mesh)
            token_ids = completions.to_lists()
            for row, source in sources.items():
                yield PatchResult(*source, token_ids[row], logits[row])


def extract_last_hidden_states(
    model: Model, prompts: Sequence[Sequence[int]], layers: Sequence[int], num_tokens: int
) -> list[Float[np.ndarray, "layers tokens D"]]:
    """Return the outputs of several blocks at each prompt's last `num_tokens`, from one pass."""
    mesh = model.runtime.mesh

    def run_batch(indices: list[int], shape: BatchShape) -> np.ndarray:
        rows = [prompts[index] for index in indices]
        clean = _run_clean_pass(model, rows, shape, layers, min(num_tokens, shape.length))
        return get_local_rows(clean.hidden_states, mesh)

    return map_by_length(run_batch, list(map(len, prompts)), mesh)


def _run_clean_pass(
    model: Model,
    prompts: Sequence[Sequence[int]],
    shape: BatchShape,
    layers: Sequence[int],
    suffix_length: int,
) -> CleanPass:
    mesh = model.runtime.mesh
    tokens = np.zeros(shape, np.int32)
    positions = np.full(shape, PAD_POSITION, np.int32)
    for row, ids in enumerate(prompts):
        tokens[row, -len(ids) :] = ids
        positions[row, -len(ids) :] = range(len(ids))
    batch = shard_batch((tokens, positions), mesh)
    return _clean_step(model, suffix_length, replicate(np.array(layers, np.int32), mesh), *batch)


@partial(JitFunction, static_argnums=1)
def _clean_step(
    model: Model,
    suffix_length: int,
    layers: Int[Array, " layers"],
    tokens: Int[Array, "G T"],
    positions: Int[Array, "G T"],
) -> CleanPass:
    capture = ActivationCapture(layers, positions[:, -suffix_length:])
    output = forward(model, tokens, positions, capture=capture)
    assert output.captured is not None
    entries, start = output.key_values, tokens.shape[1] - suffix_length
    # Use few lengths, since the patch step takes long to compile.
    prefix = entries.slice_columns(0, start, round_to_bucket(start, 1, smallest=32))
    suffix = entries.slice_columns(start, tokens.shape[1])
    return CleanPass((prefix,) if start else (), suffix, output.captured.swapaxes(0, 1))


@partial(JitFunction, static_argnums=(1, 2))
def _patch_step(
    model: Model,
    max_new_tokens: int,
    stop_ids: tuple[int, ...],
    clean: CleanPass,
    layer_index: Int[Array, ""],
    layer: Int[Array, ""],
    batch: PatchBatch,
) -> tuple[Completions, Float[Array, "B V"]]:
    num_slots = jnp.shape(batch.max_lengths)[1]
    vectors, is_unscaled, is_norm_matched, max_lengths = (
        rearrange(jnp.asarray(x), "g c ... -> (g c) ...")
        for x in (batch.vectors, batch.is_unscaled, batch.is_norm_matched, batch.max_lengths)
    )
    model = model.gather_for_decoding()
    positions = jnp.repeat(clean.suffix.positions, num_slots, axis=0)
    hidden = jnp.repeat(clean.hidden_states[:, layer_index], num_slots, axis=0)
    edits = [
        ActivationEdit(layer, jnp.where(mask, positions, PAD_POSITION), vectors, norm_matched=match)
        for mask, match in ((is_unscaled, False), (is_norm_matched, True))
    ]
    cached = CachedActivations(layer, hidden, clean.suffix)
    prefill = forward(model, cached, positions, prefixes=clean.prefixes, edits=edits)
    logits = compute_next_logits(model, prefill)
    keys = make_row_keys(jnp.zeros((len(positions), 2), jnp.uint32))
    request = GenerationRequest(
        keys, max_lengths, SamplingParams.create(0.0), max_new_tokens, stop_ids
    )
    return decode(model, prefill.key_values, logits, request, clean.prefixes), logits
