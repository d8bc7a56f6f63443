"""The shape and logical axes of every parameter, and the `Model` that holds them.

A parameter tree is flat. Names are Hugging Face's without their prefixes (`embed_tokens`, `norm`,
`q_proj.weight`); those with a dot belong to a block and are stacked on a leading layer axis.
Matrices are `[out, in]`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from flax import struct
from jax.sharding import Mesh, NamedSharding

from nla_jax.models.config import ModelConfig
from nla_jax.runtime.config import Runtime
from nla_jax.runtime.sharding import (
    AnyMesh,
    Axes,
    constrain_sharding,
    make_sharding,
    put_with_sharding,
)

Params = dict[str, jax.Array]

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = ATTENTION_PROJECTIONS + MLP_PROJECTIONS
VALUE_HEAD = "value_head"
# Projections of one input. For decoding, their weights may be concatenated; that is never stored.
FUSED_PROJECTIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}

_AXES: dict[str, Axes] = {
    "embed_tokens": ("vocab", "embed"),
    "lm_head": ("vocab", "embed"),
    VALUE_HEAD: (None, "embed"),
    "q_proj": ("heads", "embed"),
    "k_proj": ("heads", "embed"),
    "v_proj": ("heads", "embed"),
    "o_proj": ("embed", "heads"),
    "gate_proj": ("mlp", "embed"),
    "up_proj": ("mlp", "embed"),
    "down_proj": ("embed", "mlp"),
    **dict.fromkeys(FUSED_PROJECTIONS, (None, "embed")),
}


@dataclass(frozen=True)
class LayerSelection:
    """A part of a model: its first blocks, and optionally the layers after the last block."""

    num_layers: int
    final_norm: bool = True
    lm_head: bool = True


def is_stacked(name: str) -> bool:
    return "." in name


def is_adapter_or_head(name: str) -> bool:
    """Return whether `name` is not part of a base model. Such parameters are always float32."""
    return name == VALUE_HEAD or ".lora_" in name


def get_hf_module_path(name: str) -> str:
    """Return the path of a block's module in Hugging Face models, such as `self_attn.q_proj`."""
    if name in MLP_PROJECTIONS:
        return f"mlp.{name}"
    return name if name.endswith("layernorm") else f"self_attn.{name}"


def get_param_shapes(
    config: ModelConfig, selection: LayerSelection | None = None
) -> dict[str, tuple[int, ...]]:
    selection = selection or LayerSelection(config.num_hidden_layers)
    hidden_size = config.hidden_size
    mlp_size = config.intermediate_size
    query_size = config.num_attention_heads * config.head_dim
    key_size = config.num_key_value_heads * config.head_dim
    block: dict[str, tuple[int, ...]] = {
        "q_proj.weight": (query_size, hidden_size),
        "k_proj.weight": (key_size, hidden_size),
        "v_proj.weight": (key_size, hidden_size),
        "o_proj.weight": (hidden_size, query_size),
        "gate_proj.weight": (mlp_size, hidden_size),
        "up_proj.weight": (mlp_size, hidden_size),
        "down_proj.weight": (hidden_size, mlp_size),
        "input_layernorm.weight": (hidden_size,),
        "post_attention_layernorm.weight": (hidden_size,),
    }
    if config.qkv_bias:
        block |= {
            "q_proj.bias": (query_size,),
            "k_proj.bias": (key_size,),
            "v_proj.bias": (key_size,),
        }
    if config.qk_norm:
        block |= {f"{name}_norm.weight": (config.head_dim,) for name in "qk"}
    if config.sandwich_norms:
        block |= {
            f"{name}_feedforward_layernorm.weight": (hidden_size,) for name in ("pre", "post")
        }
    shapes = {name: (selection.num_layers, *shape) for name, shape in block.items()}
    shapes["embed_tokens"] = (config.vocab_size, hidden_size)
    if selection.final_norm:
        shapes["norm"] = (hidden_size,)
    if selection.lm_head and not config.tie_word_embeddings:
        shapes["lm_head"] = (config.vocab_size, hidden_size)
    return shapes


def get_param_axes(name: str) -> Axes:
    module, _, kind = name.partition(".")
    rows, columns = _AXES.get(module, (None, None))
    axes: dict[str, Axes] = {
        "": (rows, columns),
        "weight": (None, rows, columns),
        "bias": (None, rows),
        "lora_a": (None, None, columns),
        "lora_b": (None, rows, None),
    }
    return axes[kind]


def get_param_sharding(mesh: AnyMesh, name: str, shape: tuple[int, ...]) -> NamedSharding:
    return make_sharding(mesh, shape, get_param_axes(name))


def shard_params(params: Mapping[str, jax.Array | np.ndarray], mesh: Mesh) -> Params:
    """Transfer each parameter to the mesh with its sharding."""
    return {
        name: put_with_sharding(value, get_param_sharding(mesh, name, value.shape))
        for name, value in params.items()
    }


def is_matmul_weight(name: str) -> bool:
    """Return whether a parameter can be held in the compute dtype without changing any result."""
    module, _, kind = name.partition(".")
    return name == "lm_head" or (module in (*PROJECTIONS, *FUSED_PROJECTIONS) and kind != "bias")


def all_gather_params(
    params: Params, mesh: Mesh, dtype: str | None, one_layer: bool = False
) -> Params:
    """Replicate parameters along the `fsdp` axis.

    Args:
        params: The parameters to gather.
        mesh: The mesh that they are sharded over.
        dtype: If given, matmul weights are cast to it first, so that less is sent.
        one_layer: Whether `params` lack the leading layer axis.
    """

    def gather(name: str, value: jax.Array) -> jax.Array:
        axes = get_param_axes(name)[one_layer:]
        if dtype and is_matmul_weight(name):
            value = constrain_sharding(value.astype(dtype), mesh, *axes)
        return constrain_sharding(
            value, mesh, *(None if axis == "embed" else axis for axis in axes)
        )

    return {name: gather(name, value) for name, value in params.items()}


def count_params(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


@struct.dataclass
class Model:
    """A model's config and parameters.

    `trainable_params` holds LoRA factors, or float32 replacements for frozen weights. The base
    model, a policy and its reference share one `frozen_params`.
    """

    config: ModelConfig = struct.field(pytree_node=False)
    runtime: Runtime = struct.field(pytree_node=False)
    frozen_params: Params
    trainable_params: Params = struct.field(default_factory=dict)
    lora_scale: float = struct.field(pytree_node=False, default=1.0)

    @property
    def params(self) -> Params:
        return self.frozen_params | self.trainable_params

    def with_trainable_params(self, trainable_params: Params) -> "Model":
        return Model(
            self.config, self.runtime, self.frozen_params, trainable_params, self.lora_scale
        )

    def with_rematerialization(self, rematerialize: bool | None) -> "Model":
        """Override the runtime's choice, unless `rematerialize` is None."""
        if rematerialize is None:
            return self
        return replace(self, runtime=replace(self.runtime, rematerialize=rematerialize))

    @property
    def head_name(self) -> str:
        return "embed_tokens" if self.config.tie_word_embeddings else "lm_head"

    def with_head_gathered(self) -> "Model":
        """Gather the output layer once, ahead of a loop that would gather it in each iteration."""
        name = self.head_name
        head = all_gather_params({name: self.params[name]}, self.runtime.mesh, None)
        return self.with_trainable_params(self.trainable_params | head)

    def gather_for_decoding(self) -> "Model":
        """Gather and cast all parameters once, if the runtime has the memory for that."""
        if not self.runtime.gather_to_sample:
            return self
        gather = partial(all_gather_params, mesh=self.runtime.mesh, dtype=self.runtime.dtype)
        return replace(
            self,
            frozen_params=gather(self.frozen_params),
            trainable_params=gather(self.trainable_params),
        )
