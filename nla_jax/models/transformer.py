"""The one forward pass. Extraction, generation, the AV, the AR and all training call it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, ArrayLike, Float, Int

from nla_jax.models.attention import (
    NO_WINDOW,
    REMAT_SAVE_NAME,
    Branches,
    KeyValues,
    compute_attention,
    compute_rope_table,
)
from nla_jax.models.fused_attention import choose_kernel, compute_fused_attention, is_cudnn_forward
from nla_jax.models.hooks import (
    EDIT_SAVE_NAME,
    EMBEDDING_LAYER,
    PAD_POSITION,
    ActivationCapture,
    ActivationEdit,
    take_columns,
)
from nla_jax.models.kv_cache import KVCache
from nla_jax.models.layers import DecoderBlock, rms_norm
from nla_jax.models.matmul import apply_linear
from nla_jax.models.params import Model, Params, all_gather_params, is_stacked
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import constrain_sharding, count_shards

MASKED_LOGIT = -1e30
LayerKV = tuple[Float[Array, "G K H S"], Float[Array, "G K S H"]]


@struct.dataclass
class ForwardOutput:
    hidden: Float[Array, "B T D"]  # the last block's output, before the final norm
    key_values: KeyValues  # of these tokens, to be the prefix of a later call
    captured: Float[Array, "C B P D"] | None
    cache: KVCache | None


@struct.dataclass
class CachedActivations:
    """Hidden states and KV entries cached through block `layer`. B / G rows share each entry."""

    layer: Int[Array, ""]
    hidden: Float[Array, "B T D"]
    key_values: KeyValues


class _Carry(NamedTuple):
    hidden: Float[Array, "B T D"]
    captured: Float[ArrayLike, "C B P D"] | None
    cache: KVCache | None


class _LayerInputs(NamedTuple):
    """The arrays that are scanned over layers."""

    trainable_params: Params
    prefixes: list[LayerKV]


def make_position_ids(
    lengths: Int[Array, " B"], sequence_length: int, start: Int[Array, ""] | int = 0
) -> Int[Array, "B T"]:
    """Return the positions of right-padded rows that follow `start` earlier tokens."""
    columns = jnp.arange(sequence_length)
    return jnp.where(columns < lengths[:, None], start + columns, PAD_POSITION)


def forward(
    model: Model,
    tokens: Int[Array, "B T"] | CachedActivations,
    positions: Int[Array, "B T"],
    *,
    prefixes: Sequence[KeyValues] = (),
    cache: KVCache | None = None,
    edits: Sequence[ActivationEdit] = (),
    capture: ActivationCapture | None = None,
    last_layer: int | None = None,
    output_indices: Int[Array, "B P"] | None = None,
    branch_positions: Int[Array, "B T"] | None = None,
) -> ForwardOutput:
    """Run `tokens` as a continuation of `prefixes`.

    Args:
        model: The model to run.
        tokens: Token ids, or cached activations, whose blocks are then skipped.
        positions: Each token's position. Padding has `PAD_POSITION`, and may be on either side.
        prefixes: The keys and values of earlier tokens.
        cache: For decoding; the new keys and values are appended to it.
        edits: Changes to the residual stream.
        capture: Hidden states to record.
        last_layer: The last block to run; by default the model's last.
        output_indices: If given, the last block computes and returns only these columns.
        branch_positions: For rows that hold several sequences, one after another: the position at
            which each token's sequence leaves the prefixes. A sequence must not start at the
            position after the previous one's end, or the two are treated as one.

    Returns:
        The outputs. Those that a jitted caller does not use cost nothing.
    """
    config = model.config
    num_layers = config.num_hidden_layers if last_layer is None else last_layer + 1
    ropes = list(dict.fromkeys(config.ropes))
    tables = [compute_rope_table(positions, rope, config.head_dim) for rope in ropes]
    branches = None
    if branch_positions is not None:
        columns = jnp.broadcast_to(jnp.arange(positions.shape[1]), positions.shape)
        branches = Branches(branch_positions, columns)
    runner = _LayerRunner(
        model,
        positions,
        [prefix.positions for prefix in prefixes],
        edits,
        capture,
        branches,
        jnp.stack(tables),
        [ropes.index(rope) for rope in config.ropes],
    )

    step: Callable[..., tuple[_Carry, LayerKV]] = runner.run_layer
    first_layer: ArrayLike = EMBEDDING_LAYER
    if isinstance(tokens, CachedActivations):
        step = partial(runner.run_uncached_layer, tokens)
        hidden, first_layer = tokens.hidden, tokens.layer
    else:
        hidden = embed_tokens(model, tokens, is_decoding=cache is not None)
    reserved = None if cache is None else cache.reserve_slots(positions)
    carry = runner.apply_hooks(_Carry(hidden, 0.0, reserved), positions, first_layer)

    inputs = _LayerInputs(
        _select_stacked(model.trainable_params), [(x.keys, x.values) for x in prefixes]
    )
    num_scanned = num_layers if output_indices is None else num_layers - 1
    step = jax.checkpoint(step, prevent_cse=False, policy=_get_remat_policy(model))
    carry, key_values = _scan_layers(step, carry, inputs, num_scanned)
    if output_indices is not None:
        last_inputs = jax.tree.map(lambda stack: stack[num_scanned], inputs)
        carry, last = runner.run_layer(num_scanned, carry, last_inputs, output_indices)
        key_values = jax.tree.map(lambda x, y: jnp.concatenate([x, y[None]]), key_values, last)
    captured = None if carry.captured is None else jnp.asarray(carry.captured)
    return ForwardOutput(carry.hidden, KeyValues(*key_values, positions), captured, carry.cache)


@dataclass(frozen=True, eq=False)
class _LayerRunner:
    """Runs any one layer of a forward pass."""

    model: Model
    positions: Int[Array, "B T"]
    prefix_positions: Sequence[Int[Array, "G S"]]
    edits: Sequence[ActivationEdit]
    capture: ActivationCapture | None
    branches: Branches | None
    rope_tables: Float[Array, "tables B T 2 H"]
    rope_table_indices: Sequence[int]  # for each layer

    def run_layer(
        self,
        layer: Any,
        carry: _Carry,
        inputs: _LayerInputs,
        output_indices: Int[Array, "B P"] | None = None,
    ) -> tuple[_Carry, LayerKV]:
        model, runtime = self.model, self.model.runtime
        # Frozen weights are indexed inside the checkpoint, so the backward pass reads them again
        # instead of saving a copy, and a truncated model needs no sliced copy.
        params = {
            name: jax.lax.dynamic_index_in_dim(stack, layer, 0, False, allow_negative_indices=False)
            for name, stack in _select_stacked(model.frozen_params).items()
        } | inputs.trainable_params
        # In decoding there are few tokens, and the compiler may move those instead.
        if carry.cache is None and runtime.mesh.shape["fsdp"] > 1:
            params = all_gather_params(params, runtime.mesh, runtime.dtype, one_layer=True)
        prefixes = [
            KeyValues(*layer_kv, positions)
            for layer_kv, positions in zip(inputs.prefixes, self.prefix_positions, strict=True)
        ]
        block: Any = DecoderBlock(model.config, runtime, model.lora_scale)
        hidden, (key_values, cache) = block.apply(
            {"params": params},
            carry.hidden,
            self.positions,
            self.rope_tables[_select_for_layer(self.rope_table_indices, layer)],
            partial(self._attend, layer, prefixes, carry.cache, output_indices),
            output_indices,
        )
        positions = self.positions
        if output_indices is not None:
            positions = take_columns(positions, output_indices)
        carry = self.apply_hooks(_Carry(hidden, carry.captured, cache), positions, layer)
        return carry, (key_values.keys, key_values.values)

    def run_uncached_layer(
        self, cached: CachedActivations, layer: Int[Array, ""], carry: _Carry, inputs: _LayerInputs
    ) -> tuple[_Carry, LayerKV]:
        """Run the layer, unless `cached` has its keys and values."""
        entries = cached.key_values
        num_copies = len(self.positions) // len(entries.positions)

        def read_cached() -> tuple[_Carry, LayerKV]:
            keys, values = (
                jnp.repeat(x[layer], num_copies, 0) for x in (entries.keys, entries.values)
            )
            return carry, (keys, values)

        run = partial(self.run_layer, layer, carry, inputs)
        return jax.lax.cond(layer > cached.layer, run, read_cached)

    def apply_hooks(self, carry: _Carry, positions: Int[Array, "B T"], layer: ArrayLike) -> _Carry:
        hidden, captured = carry.hidden, None
        for edit in self.edits:
            hidden = edit.apply(hidden, positions, layer)
        hidden = constrain_sharding(hidden, self.model.runtime.mesh, "batch")
        if self.capture is not None and carry.captured is not None:
            captured = self.capture.record(carry.captured, hidden, positions, layer)
        return _Carry(hidden, captured, carry.cache)

    def _attend(
        self,
        layer: Any,
        prefixes: Sequence[KeyValues],
        cache: KVCache | None,
        output_indices: Int[Array, "B P"] | None,
        key_values: KeyValues,
        queries: Float[Array, "B P N H"],
        positions: Int[Array, "B P"],
    ) -> tuple[Float[Array, "B P N H"], tuple[KeyValues, KVCache | None]]:
        config, runtime, branches = self.model.config, self.model.runtime, self.branches
        window = _select_for_layer([size or NO_WINDOW for size in config.windows], layer)
        if output_indices is not None:
            branches = jax.tree.map(lambda x: take_columns(x, output_indices), branches)

        def attend_to(latest: KeyValues) -> Array:
            sources = [*prefixes, latest]
            return compute_attention(queries, positions, sources, window, runtime.dtype, branches)

        kernel = choose_kernel(config, runtime, positions.shape[1], branches is not None)
        if cache is not None:
            cache = cache.write(layer, key_values)
            output = cache.read(layer, attend_to)
        elif kernel == "xla" or output_indices is not None:
            output = attend_to(key_values)
        else:
            output = compute_fused_attention(
                kernel, queries, [*prefixes, key_values], window, config, runtime, branches
            )
        return output, (key_values, cache)


def encode_prefix(
    model: Model, tokens: Int[Array, " T"], last_layer: int | None = None
) -> tuple[KeyValues, ...]:
    """Compute the `prefixes` for rows that all start with `tokens`."""
    if len(tokens) == 0:
        return ()
    positions = jnp.arange(len(tokens))[None]
    return (forward(model, tokens[None], positions, last_layer=last_layer).key_values,)


def should_share_prefix(model: Model, prefix_length: int, num_rows: int) -> bool:
    """Return whether a prefix repays its pass, which reads all weights and writes any gradients."""
    mesh = model.runtime.mesh
    overhead = get_platform_profile(mesh).tokens_per_weight_read * (1 if model.frozen_params else 4)
    return prefix_length * (num_rows - 1) > overhead * count_shards(mesh, "batch")


def embed_tokens(
    model: Model, tokens: Int[Array, "B T"], is_decoding: bool = False
) -> Float[Array, "B T D"]:
    table, mesh = model.params["embed_tokens"], model.runtime.mesh
    if not is_decoding:  # otherwise the compiler gathers every device's rows instead
        table = constrain_sharding(table, mesh, "vocab", None)
    embeddings = constrain_sharding(table[tokens], mesh, "batch").astype(jnp.float32)
    return embeddings * _get_embedding_scale(model)


def project_onto_embeddings(model: Model, vectors: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
    """Compute each vector's dot product with the input embedding of every token."""
    rows = vectors.reshape(-1, vectors.shape[-1]) * _get_embedding_scale(model)
    scores = apply_linear(rows, model.params["embed_tokens"], model.runtime)
    scores = constrain_sharding(scores, model.runtime.mesh, "batch", "vocab")
    return scores.reshape(*vectors.shape[:-1], -1)


def apply_final_norm(model: Model, hidden: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
    return rms_norm(model.config, hidden, model.params["norm"])


def compute_logits(model: Model, hidden: Float[Array, "*B D"]) -> Float[Array, "*B V"]:
    """Compute next-token logits. Ids that the tokenizer lacks get no probability."""
    config = model.config
    rows = apply_final_norm(model, hidden).reshape(-1, config.hidden_size) / config.temperature
    logits = apply_linear(rows, model.params[model.head_name], model.runtime)
    if config.num_tokens is not None and config.num_tokens < config.vocab_size:
        logits = jnp.where(jnp.arange(config.vocab_size) < config.num_tokens, logits, MASKED_LOGIT)
    logits = constrain_sharding(logits, model.runtime.mesh, "batch", "vocab")
    return logits.reshape(*hidden.shape[:-1], -1)


def _get_embedding_scale(model: Model) -> float:
    # Gemma was trained with this factor rounded to the compute dtype.
    scale = model.config.hidden_size**0.5 if model.config.scale_embeddings else 1.0
    return float(jnp.dtype(model.runtime.dtype).type(scale))


def _get_remat_policy(model: Model) -> Callable[..., bool]:
    """Save only each block's input, or also the outputs of its matmuls and of attention."""
    policies = jax.checkpoint_policies
    if model.runtime.rematerialize:
        return policies.save_only_these_names(EDIT_SAVE_NAME)
    by_name = policies.save_only_these_names(EDIT_SAVE_NAME, REMAT_SAVE_NAME)
    return policies.save_from_both_policies(by_name, is_cudnn_forward)


def _scan_layers(
    step: Callable[..., tuple[_Carry, LayerKV]], carry: _Carry, inputs: _LayerInputs, count: int
) -> tuple[_Carry, LayerKV]:
    """Scan with an explicit counter: cuBLAS reads a slice in place only if a counter selects it."""

    def counted_step(state: tuple[Array, _Carry], layer_inputs: _LayerInputs) -> tuple[Any, Any]:
        carry, outputs = step(*state, layer_inputs)
        return (state[0] + 1, carry), outputs

    inputs = jax.tree.map(lambda stack: stack[:count], inputs)
    (_, carry), outputs = jax.lax.scan(counted_step, (jnp.int32(0), carry), inputs, length=count)
    return carry, outputs


def _select_for_layer(values: Sequence[int], layer: Any) -> Int[ArrayLike, ""]:
    """Index `values` by layer, statically if they are all the same."""
    return values[0] if len(set(values)) == 1 else jnp.asarray(values)[layer]


def _select_stacked(params: Params) -> Params:
    return {name: value for name, value in params.items() if is_stacked(name)}
