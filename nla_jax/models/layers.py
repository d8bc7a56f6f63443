"""One decoder block, for every model family."""

from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import linen as nn
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from nla_jax.models.attention import REMAT_SAVE_NAME, KeyValues, apply_rope
from nla_jax.models.config import ModelConfig
from nla_jax.models.hooks import take_columns
from nla_jax.models.matmul import apply_gpu_fusion_barrier, apply_linear
from nla_jax.models.params import FUSED_PROJECTIONS, get_param_shapes
from nla_jax.runtime.config import Runtime
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import constrain_sharding

ACTIVATIONS = {"silu": jax.nn.silu, "gelu": jax.nn.gelu}
State = TypeVar("State")


def rms_norm(
    config: ModelConfig, inputs: Float[Array, "*B D"], weight: Float[Array, " D"]
) -> Float[Array, "*B D"]:
    inputs = inputs.astype(jnp.float32)
    mean_square = jnp.mean(jnp.square(inputs), axis=-1, keepdims=True)
    gain = weight.astype(jnp.float32) + config.norm_offset
    return inputs * jax.lax.rsqrt(mean_square + config.rms_norm_eps) * gain


class DecoderBlock(nn.Module):
    """A block whose `params` are one layer of the stacked weights.

    The residual stream stays in float32.
    """

    config: ModelConfig
    runtime: Runtime
    lora_scale: float

    def __call__(
        self,
        hidden: Float[Array, "B T D"],
        positions: Int[Array, "B T"],
        rope_table: Float[Array, "B T 2 H"],
        attend: Callable[[KeyValues, Array, Array], tuple[Array, State]],
        output_indices: Int[Array, "B P"] | None = None,
    ) -> tuple[Float[Array, "B P D"], State]:
        """Apply the block.

        Args:
            hidden: The residual stream.
            positions: Each token's position.
            rope_table: The rotations for `positions`.
            attend: Maps this block's keys and values, its queries and their positions to the
                attention output and any state of the caller's.
            output_indices: If given, queries and the MLP are computed only for these columns.

        Returns:
            The new residual stream, and the state from `attend`.
        """
        config, dtype = self.config, self.runtime.dtype
        normed = self.cast_inputs(self.apply_norm("input_layernorm", hidden))
        # Under `jit`, the queries cost nothing here unless they are used.
        queries, keys, values = self.project_group("qkv_proj", normed)
        keys = apply_rope(self.split_heads(keys, "k_norm"), rope_table)
        key_values = KeyValues(
            rearrange(keys, "b s k h -> b k h s").astype(dtype),
            rearrange(self.split_heads(values), "b s k h -> b k s h").astype(dtype),
            positions,
        )
        if output_indices is not None:
            hidden, normed, positions, rope_table = (
                take_columns(x, output_indices) for x in (hidden, normed, positions, rope_table)
            )
            queries = self.project_group("qkv_proj", normed)[0]

        queries = apply_rope(self.split_heads(queries, "q_norm"), rope_table)
        heads, state = attend(key_values, queries * config.attention_scale, positions)
        attention_output = self.project("o_proj", rearrange(heads, "b t n h -> b t (n h)"))
        if not config.sandwich_norms:
            hidden += attention_output
            return hidden + self.apply_mlp(
                self.apply_norm("post_attention_layernorm", hidden)
            ), state
        hidden += self.apply_norm("post_attention_layernorm", attention_output)
        mlp_output = self.apply_mlp(self.apply_norm("pre_feedforward_layernorm", hidden))
        return hidden + self.apply_norm("post_feedforward_layernorm", mlp_output), state

    def split_heads(
        self, projected: Float[Array, "B T NH"], norm_name: str | None = None
    ) -> Float[Array, "B T N H"]:
        heads = rearrange(projected, "b t (n h) -> b t n h", h=self.config.head_dim)
        heads = constrain_sharding(heads, self.runtime.mesh, "batch", None, "heads")
        return self.apply_norm(norm_name, heads) if norm_name and self.config.qk_norm else heads

    def apply_mlp(self, normed: Float[Array, "B T D"]) -> Float[Array, "B T D"]:
        gate, up = self.project_group("gate_up_proj", self.cast_inputs(normed))
        inner = ACTIVATIONS[self.config.activation](gate) * up
        inner = constrain_sharding(inner, self.runtime.mesh, "batch", None, "mlp")
        return self.project("down_proj", self.cast_inputs(inner))

    def apply_norm(self, name: str, inputs: Float[Array, "*B D"]) -> Float[Array, "*B D"]:
        return rms_norm(self.config, inputs, self.get_variable("params", f"{name}.weight"))

    def cast_inputs(self, inputs: Float[Array, "*B in"]) -> Float[Array, "*B in"]:
        """Cast once for all the matmuls that read `inputs`, so that their gradients are narrow."""
        is_narrow = get_platform_profile(self.runtime.mesh).narrow_matmul_outputs
        return inputs.astype(self.runtime.dtype) if is_narrow else inputs

    def project_group(self, name: str, inputs: Float[Array, "B T in"]) -> list[Array]:
        """Apply the projections that `name` stands for, as one matmul if they have been fused."""
        members = FUSED_PROJECTIONS[name]
        if not self.has_variable("params", f"{name}.weight"):
            return [self.project(member, inputs) for member in members]
        shapes = get_param_shapes(self.config)
        boundaries = accumulate(shapes[f"{member}.weight"][1] for member in members[:-1])
        outputs = jnp.split(self.project(name, inputs), list(boundaries), axis=-1)
        return list(map(self.add_bias, members, outputs))

    def project(self, name: str, inputs: Float[Array, "B T in"]) -> Float[Array, "B T out"]:
        is_narrow = get_platform_profile(self.runtime.mesh).narrow_matmul_outputs

        def multiply(rows: Array, kind: str) -> Array:
            weight: Array = self.get_variable("params", f"{name}.{kind}")
            return apply_linear(rows, weight, self.runtime, is_narrow)

        def mark_saved(outputs: Array) -> Array:
            if inputs.shape[1] > 1:  # decoding saves nothing
                outputs = apply_gpu_fusion_barrier(outputs, self.runtime)
            return checkpoint_name(outputs, REMAT_SAVE_NAME)

        rows = rearrange(inputs, "b t i -> (b t) i")
        outputs = multiply(rows, "weight")
        if self.has_variable("params", f"{name}.lora_a"):
            # In bfloat16 the scale itself would be rounded.
            low_rank = multiply(rows, "lora_a").astype(jnp.float32) * self.lora_scale
            outputs += multiply(mark_saved(self.cast_inputs(low_rank)), "lora_b")
        outputs = mark_saved(outputs.astype(self.runtime.dtype))
        outputs = rearrange(outputs.astype(jnp.float32), "(b t) o -> b t o", b=len(inputs))
        return self.add_bias(name, outputs)

    def add_bias(self, name: str, outputs: Float[Array, "B T out"]) -> Float[Array, "B T out"]:
        """Add it after the cast: with a bias epilogue, cuBLAS needs a copy of the weights."""
        if not self.has_variable("params", f"{name}.bias"):
            return outputs
        return outputs + self.get_variable("params", f"{name}.bias")
