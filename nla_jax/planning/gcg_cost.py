"""The cost of a GCG step on some hardware, for `nla plan`. All but the weights are estimates."""

from typing import Any

import jax.numpy as jnp

from nla_jax.arithmetic import round_up
from nla_jax.gcg.config import MAX_TOKENS, WIDTH_STEP, SearchConfig, get_rows_per_pass
from nla_jax.inference.lora_merging import MERGED_MEMORY_FACTOR, has_memory_to_merge
from nla_jax.models.config import ModelConfig
from nla_jax.models.logprobs import get_rows_per_logit_chunk
from nla_jax.models.params import count_params, get_param_shapes, is_stacked
from nla_jax.planning.hardware import Hardware
from nla_jax.planning.mesh_search import USABLE_MEMORY_FRACTION
from nla_jax.runtime.config import WEIGHT_MEMORY_FRACTION, choose_inference_mesh_shape
from nla_jax.runtime.platform import get_platform_profile


def plan_search(
    model: ModelConfig,
    layer: int,
    num_nla_params: int,
    num_tokens: int,
    dtype: str,
    hardware: Hardware,
) -> dict[str, Any]:
    """Estimate a search step, assuming that no candidate is pruned.

    Args:
        model: The base model.
        layer: The NLA's layer.
        num_nla_params: The AV's and the AR's parameters, beside the base model's.
        num_tokens: In an explanation.
        dtype: The compute dtype.
        hardware: The devices to plan for.
    """
    chip, shapes, itemsize = hardware.chip, get_param_shapes(model), jnp.dtype(dtype).itemsize
    length = round_up(min(num_tokens, MAX_TOKENS), WIDTH_STEP)
    num_candidates = SearchConfig().candidates
    base_bytes, nla_bytes = count_params(shapes) * itemsize, num_nla_params * itemsize
    weight_bytes = base_bytes + nla_bytes
    devices_needed = weight_bytes / (WEIGHT_MEMORY_FRACTION * chip.memory)
    mesh_shape = choose_inference_mesh_shape(devices_needed, hardware.count)
    mesh, tensor = hardware.make_mesh(**mesh_shape), mesh_shape["tensor"]
    if nla_bytes < base_bytes and has_memory_to_merge(base_bytes, chip.memory * tensor):
        weight_bytes = int(MERGED_MEMORY_FACTOR * base_bytes)

    profile = get_platform_profile(mesh)
    batch_tokens = profile.gcg_searches * length
    num_layers = model.num_hidden_layers + layer + 1
    block_params = count_params({name: x[1:] for name, x in shapes.items() if is_stacked(name)})
    flops_per_token = 2 * (num_layers * block_params + model.vocab_size * model.hidden_size)
    flops = batch_tokens * flops_per_token * (3 + num_candidates / 2) / tensor

    saved_sizes = 2 * model.num_key_value_heads * model.head_dim
    if not profile.rematerialize:
        saved_sizes += 2 * (model.intermediate_size + model.num_attention_heads * model.head_dim)
    saved_bytes = saved_sizes * itemsize // tensor + 4 * model.hidden_size
    packed_tokens = batch_tokens * get_rows_per_pass(mesh, num_candidates, length)
    transient_sizes = 3 * model.intermediate_size + 9 * model.num_attention_heads * length
    bytes_by_kind = {
        "weights": weight_bytes // (tensor * mesh_shape["fsdp"]),
        "current_texts": batch_tokens * num_layers * saved_bytes,
        "candidates": 4 * packed_tokens * (transient_sizes // tensor + 6 * model.hidden_size),
        "logits": 4
        * 4
        * get_rows_per_logit_chunk(mesh, model.vocab_size)
        * model.vocab_size
        // tensor,
    }
    return {
        "mesh": mesh_shape,
        "fits": sum(bytes_by_kind.values()) <= USABLE_MEMORY_FRACTION * chip.memory,
        "bytes_per_device": sum(bytes_by_kind.values()),
        "bytes_by_kind": bytes_by_kind,
        "searches_at_once": profile.gcg_searches * mesh_shape["data"] * mesh_shape["fsdp"],
        "flops_per_step": flops * hardware.count,
        "estimated_step_seconds": flops / chip.get_flops_per_second(dtype),
    }
