"""Trainable parameters: LoRA adapters or full copies, in float32 to retain small updates."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from nla_jax.models.config import ModelConfig
from nla_jax.models.matmul import einsum_with_dtype
from nla_jax.models.params import (
    FUSED_PROJECTIONS,
    PROJECTIONS,
    VALUE_HEAD,
    LayerSelection,
    Model,
    Params,
    get_param_axes,
    get_param_shapes,
    is_matmul_weight,
    shard_params,
)
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import constrain_sharding


def compute_lora_scale(rank: int, alpha: float, rank_stabilized: bool) -> float:
    return alpha / (math.sqrt(rank) if rank_stabilized else rank)


def get_lora_shapes(
    config: ModelConfig, num_layers: int, rank: int, targets: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name in targets:
        _, output_size, input_size = get_param_shapes(config)[f"{name}.weight"]
        shapes[f"{name}.lora_a"] = (num_layers, rank, input_size)
        shapes[f"{name}.lora_b"] = (num_layers, output_size, rank)
    return shapes


def add_lora(
    model: Model,
    num_layers: int,
    rank: int,
    scale: float,
    seed: int,
    targets: Sequence[str] = PROJECTIONS,
) -> Model:
    """Add adapters, initialized as PEFT does, so that the model's function is unchanged.

    Args:
        model: The model to adapt.
        num_layers: How many of the first blocks get adapters.
        rank: Of each adapter.
        scale: Multiplies each adapter's output.
        seed: Of the initial A factors.
        targets: The projections to adapt.
    """
    rng = np.random.default_rng(seed)
    factors = {}
    for name, shape in get_lora_shapes(model.config, num_layers, rank, targets).items():
        is_random = name.endswith("lora_a")
        values = rng.uniform(-1, 1, shape) / math.sqrt(shape[-1]) if is_random else np.zeros(shape)
        factors[name] = values.astype(np.float32)
    return replace(
        model,
        trainable_params=model.trainable_params | shard_params(factors, model.runtime.mesh),
        lora_scale=scale,
    )


def unfreeze_params(model: Model, selection: LayerSelection) -> Model:
    """Make trainable copies of all parameters in `selection`, with any adapters merged."""
    params = merge_lora(model).params
    copies = {
        name: jnp.array(params[name][: shape[0]], jnp.float32, copy=True)
        for name, shape in get_param_shapes(model.config, selection).items()
    }
    copies |= {VALUE_HEAD: params[VALUE_HEAD]} if VALUE_HEAD in params else {}
    return replace(
        model, frozen_params={}, trainable_params=shard_params(copies, model.runtime.mesh)
    )


def copy_as_frozen(model: Model) -> Model:
    """Copy the trainable parameters, in the compute dtype where that changes no result."""

    def copy(name: str, value: jax.Array) -> jax.Array:
        dtype = model.runtime.dtype if is_matmul_weight(name) else value.dtype
        return jnp.array(value, dtype, copy=True)

    return model.with_trainable_params(
        {name: copy(name, value) for name, value in model.trainable_params.items()}
    )


def merge_lora(model: Model, dtype: str = "float32", fuse: bool = False) -> Model:
    """Return the same function with no adapters and no trainable parameters."""
    merged, _ = merge_lora_params(model, dtype, fuse)
    return with_merged_params(model, merged)


def merge_lora_params(model: Model, dtype: str, fuse: bool) -> tuple[Params, Float[Array, ""]]:
    """Add each adapter's update to a copy of its weight matrix.

    Args:
        model: A model, with or without adapters.
        dtype: Of the merged weights.
        fuse: Whether to also concatenate the `FUSED_PROJECTIONS`. The adapters must then cover all
            blocks. This is skipped on a CPU, and under tensor parallelism, which shards outputs.

    Returns:
        The weights that changed, and the fraction of the update that survives rounding.
    """
    params, mesh = model.params, model.runtime.mesh
    groups: dict[str, tuple[str, ...]] = {}
    if fuse and get_platform_profile(mesh).fuse_projections and mesh.shape["tensor"] == 1:
        groups |= FUSED_PROJECTIONS
    fused_names = {member for members in groups.values() for member in members}
    groups |= {n: (n,) for n in PROJECTIONS if f"{n}.lora_a" in params and n not in fused_names}

    merged, total_overlap = {}, jnp.full(2, 1e-30)
    for name, members in groups.items():
        first_stack = params.get(f"{members[0]}.lora_a", params[f"{members[0]}.weight"])
        merge_layer = partial(_merge_layer, params, members, model.lora_scale, dtype)
        stack, overlaps = jax.lax.map(merge_layer, jnp.arange(len(first_stack)))
        key = f"{name}.weight"
        merged[key] = constrain_sharding(stack, mesh, *get_param_axes(key))
        total_overlap += overlaps.sum(0)
    return merged, total_overlap[0] / total_overlap[1]


def with_merged_params(model: Model, merged: Params) -> Model:
    """Replace the adapters, and the weights that they modify, with `merged`."""
    replaced = {
        f"{member}.weight"
        for name, members in FUSED_PROJECTIONS.items()
        for member in members
        if f"{name}.weight" in merged
    }
    kept = {
        name: value
        for name, value in model.params.items()
        if ".lora_" not in name and name not in replaced
    }
    return replace(model, frozen_params=kept | merged, trainable_params={})


def _merge_layer(
    params: Params, names: Sequence[str], scale: float, dtype: str, layer: Int[Array, ""]
) -> tuple[Float[Array, "out in"], Float[Array, " 2"]]:
    """Also return the rounded update's dot product with the update, and the update's own."""
    weights, overlap, precision = [], jnp.zeros(2), jnp.finfo(dtype)
    for name in names:
        original = weight = params[f"{name}.weight"][layer]
        if f"{name}.lora_a" in params:
            down, up = params[f"{name}.lora_a"][layer], params[f"{name}.lora_b"][layer]
            update = einsum_with_dtype("or,ri->oi", up * scale, down, "float32")
            weight = original + update
            # A cast and back may be compiled away. A few columns are a sufficient sample.
            rounded = jax.lax.reduce_precision(weight[:, :16], precision.nexp, precision.nmant)
            actual, expected = rounded - original[:, :16], update[:, :16]
            overlap += jnp.stack([jnp.sum(actual * expected), jnp.sum(expected * expected)])
        weights.append(weight.astype(dtype))
    return jnp.concatenate(weights), overlap
