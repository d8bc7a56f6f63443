"""Merge LoRA adapters for inference when memory and precision allow it."""

from nla_jax.models.lora import merge_lora_params, with_merged_params
from nla_jax.models.params import Model
from nla_jax.runtime import distributed
from nla_jax.runtime.config import WEIGHT_MEMORY_FRACTION
from nla_jax.runtime.platform import JitFunction
from nla_jax.runtime.sharding import get_device_memory

MERGED_MEMORY_FACTOR = 2.7  # times the base model's size: the AR has only its first blocks
MIN_RETAINED_FRACTION = 0.95


def merge_lora_if_safe(model: Model, fuse: bool = False) -> Model:
    """Merge any adapters, unless memory is short or rounding would lose their update.

    With `fuse`, the merged copy also has fused projections, as does a model without adapters.
    """
    if not fuse and not any(name.endswith(".lora_a") for name in model.trainable_params):
        return model
    mesh = model.runtime.mesh
    base_bytes = sum(weight.nbytes for weight in model.frozen_params.values())
    device_memory = min(distributed.all_gather_object(get_device_memory()))
    if not has_memory_to_merge(base_bytes, device_memory * mesh.size // mesh.shape["data"]):
        return model
    merged, retained_fraction = _merge_step(model, model.runtime.dtype, fuse)
    return (
        with_merged_params(model, merged) if retained_fraction >= MIN_RETAINED_FRACTION else model
    )


def has_memory_to_merge(base_bytes: float, memory: float) -> bool:
    return MERGED_MEMORY_FACTOR * base_bytes <= WEIGHT_MEMORY_FRACTION * memory


_merge_step = JitFunction(merge_lora_params, static_argnums=(1, 2))
