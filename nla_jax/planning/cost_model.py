"""The cost of one training step on one device: bytes, FLOPs, traffic and time.

The state's bytes are exact, and the rest are estimates. Working memory is calibrated against
programs compiled for H100s, by `scripts/bench.py --compile-only h100`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
from jax.sharding import AbstractMesh

from nla_jax.arithmetic import ceil_divide
from nla_jax.models.config import ModelConfig
from nla_jax.models.logprobs import get_rows_per_logit_chunk
from nla_jax.models.params import (
    count_params,
    get_param_shapes,
    get_param_sharding,
    is_adapter_or_head,
    is_matmul_weight,
    is_stacked,
)
from nla_jax.planning.hardware import Hardware
from nla_jax.planning.microbatching import MicrobatchPlan
from nla_jax.runtime.sharding import count_shards

Shapes = Mapping[str, tuple[int, ...]]
COLLECTIVE_LATENCY_SECONDS = 1e-5
LAYER_LATENCY_SECONDS = 5e-5  # the kernel launches of one pass through one block


@dataclass(frozen=True)
class ComponentSpec:
    """The AV or the AR in a step."""

    num_layers: int
    trainable_shapes: Shapes
    prefix_length: int  # tokens that all rows share
    max_length: int  # of a row, after the prefix
    computes_logits: bool

    @property
    def is_fully_trained(self) -> bool:
        return not all(map(is_adapter_or_head, self.trainable_shapes))


@dataclass(frozen=True)
class StageWorkload:
    stage: str
    config: ModelConfig
    dtype: str
    components: tuple[ComponentSpec, ...]  # the AV first
    num_frozen_models: int  # under adapters
    batch_size: int
    group_size: int = 1
    excerpt_batch_size: int = 0
    validation_rows: int = 0

    @property
    def is_rl(self) -> bool:
        return self.stage == "rl"


@dataclass(frozen=True)
class CostModel:
    workload: StageWorkload
    hardware: Hardware
    mesh: AbstractMesh
    microbatches: MicrobatchPlan
    gather_to_sample: bool = False

    @property
    def sequences_per_shard(self) -> int:
        num_shards = count_shards(self.mesh, "batch")
        return self.microbatches.padded_batch_size // num_shards * self.workload.group_size

    @property
    def num_microbatches(self) -> int:
        """How many there are if every sequence has the maximum length."""
        return ceil_divide(self.sequences_per_shard, self.microbatches.microbatch_size)

    @cached_property
    def state_bytes(self) -> dict[str, int]:
        """What stays allocated through the whole stage."""
        workload = self.workload
        shapes = [component.trainable_shapes for component in workload.components]
        trainable = sum(self._count_sharded_bytes(x, 4) for x in shapes)
        copies = sum(map(self.get_copy_bytes, workload.components))
        return {
            "frozen_weights": workload.num_frozen_models * self._base_model_bytes,
            "trained_weights": trainable,
            "optimizer": 2 * trainable,
            "reference": copies if workload.is_rl else 0,
        }

    def get_copy_bytes(self, component: ComponentSpec) -> int:
        """Return the size of a frozen copy of the component's trainable parameters."""
        return self._count_sharded_bytes(component.trainable_shapes, 4, self._itemsize)

    @cached_property
    def phase_bytes(self) -> dict[str, dict[str, int]]:
        """What each phase adds to the state. The phases do not overlap."""
        workload, plan = self.workload, self.microbatches
        av, num_shards = workload.components[0], count_shards(self.mesh, "batch")
        candidates = (
            self._get_learning_bytes(x, plan.microbatch_size) for x in workload.components
        )
        phases = {"learning": max(candidates, key=lambda kinds: sum(kinds.values()))}
        if workload.excerpt_batch_size:
            num_rows = ceil_divide(workload.excerpt_batch_size, num_shards)
            phases["excerpts"] = self._get_learning_bytes(av, num_rows)
        if workload.is_rl:
            num_rows = self.sequences_per_shard // plan.num_sampling_batches
            phases["sampling"] = self._get_decoding_bytes(num_rows)
        if workload.validation_rows:
            kinds = self._get_decoding_bytes(ceil_divide(workload.validation_rows, num_shards))
            # Validation also scores texts under the base model, which it loads if need be.
            base_bytes = 0 if workload.num_frozen_models else self._base_model_bytes
            phases["validation"] = (
                kinds if sum(kinds.values()) > base_bytes else {"base_model": base_bytes}
            )
        return phases

    @cached_property
    def peak_bytes(self) -> int:
        largest_phase = max(sum(kinds.values()) for kinds in self.phase_bytes.values())
        return sum(self.state_bytes.values()) + largest_phase

    @cached_property
    def flops(self) -> dict[str, float]:
        """On each device, including rematerialization."""
        components = self.workload.components
        learning = sum(
            (self._count_passes(x) + x.is_fully_trained) * self._get_pass_flops(x)
            for x in components
        )
        if not self.workload.is_rl:
            return {"learning": learning}
        return {"learning": learning, "sampling": self._get_pass_flops(components[0])}

    @cached_property
    def traffic(self) -> dict[str, dict[str, float]]:
        """The bytes that each device receives, by phase and collective."""
        workload = self.workload
        data, fsdp = self.mesh.shape["data"], self.mesh.shape["fsdp"]
        num_passes = self.num_microbatches + 1  # the prefix has its own
        gradients = num_passes * self.state_bytes["trained_weights"]
        weights = num_passes * sum(
            (self._count_passes(x) - self._rematerialize) * self._get_gathered_model_bytes(x)
            for x in workload.components
        )
        traffic = {
            "learning": {
                "all_gather_weights": weights * (fsdp - 1) / fsdp,
                "reduce_scatter_gradients": gradients * (fsdp - 1),
                "all_reduce_gradients": 2 * gradients * (data - 1) / data,
                "all_reduce_activations": sum(
                    self._count_passes(x) * self._get_tensor_parallel_bytes(x)
                    for x in workload.components
                ),
            }
        }
        if workload.is_rl:
            av = workload.components[0]
            num_gathers = 1 if self.gather_to_sample else self._num_decode_steps
            weights = num_gathers * self._get_gathered_model_bytes(av)
            traffic["sampling"] = {
                "all_gather_weights": weights * (fsdp - 1) / fsdp,
                "all_reduce_activations": self._get_tensor_parallel_bytes(av),
            }
        return traffic

    @cached_property
    def seconds(self) -> dict[str, float]:
        """A roofline estimate: each phase runs at the peak rate of what limits it."""
        chip, shape, components = self.hardware.chip, self.mesh.shape, self.workload.components
        spans = {"all_reduce_activations": shape["tensor"], "all_reduce_gradients": self.mesh.size}
        seconds = {}
        for phase, kinds in self.traffic.items():
            times = {
                kind: size
                / self.hardware.get_link_bandwidth(spans.get(kind, shape["tensor"] * shape["fsdp"]))
                for kind, size in kinds.items()
            }
            serial = times.pop("all_reduce_activations")  # the others can overlap with matmuls
            limits = [
                self.flops[phase] / chip.get_flops_per_second(self.workload.dtype),
                sum(times.values()),
            ]
            if phase == "sampling":
                av, num_steps = components[0], self._num_decode_steps
                limits.append(num_steps * self._get_gathered_model_bytes(av) / chip.bandwidth)
                mean_cache_bytes = self.phase_bytes[phase]["kv_cache"] / 3
                latency = LAYER_LATENCY_SECONDS + 2 * COLLECTIVE_LATENCY_SECONDS * (
                    shape["tensor"] > 1
                )
                if not (self.gather_to_sample or av.is_fully_trained):  # adapters are not merged
                    latency += LAYER_LATENCY_SECONDS
                    serial += num_steps * 4 * self.get_copy_bytes(av) / chip.bandwidth
                serial += num_steps * (mean_cache_bytes / chip.bandwidth + av.num_layers * latency)
            else:  # each micro-batch launches its kernels, and adds to the gradients
                num_blocks = sum(self._count_passes(x) * x.num_layers for x in components)
                accumulation = 3 * self.state_bytes["trained_weights"] / chip.bandwidth
                serial += self.num_microbatches * (
                    num_blocks * LAYER_LATENCY_SECONDS + accumulation
                )
            seconds[phase] = max(limits) + serial
        return seconds

    @property
    def _itemsize(self) -> int:
        return jnp.dtype(self.workload.dtype).itemsize

    @property
    def _rematerialize(self) -> bool:
        return bool(self.microbatches.rematerialize)

    @property
    def _num_decode_steps(self) -> int:
        return self.microbatches.num_sampling_batches * self.workload.components[0].max_length

    @cached_property
    def _base_model_bytes(self) -> int:
        return self._count_sharded_bytes(get_param_shapes(self.workload.config), self._itemsize)

    def _shard_size(self, size: int) -> int:
        """Return a tensor-parallel dimension's size on one device."""
        tensor = self.mesh.shape["tensor"]
        return size // tensor if size % tensor == 0 else size

    def _count_sharded_bytes(self, shapes: Shapes, itemsize: int, matmul_itemsize: int = 0) -> int:
        def count_bytes(name: str, shape: tuple[int, ...]) -> int:
            size = math.prod(get_param_sharding(self.mesh, name, shape).shard_shape(shape))
            return size * (
                matmul_itemsize if matmul_itemsize and is_matmul_weight(name) else itemsize
            )

        return sum(count_bytes(name, shape) for name, shape in shapes.items())

    def _count_passes(self, component: ComponentSpec) -> int:
        """Count the forward and backward passes, any recomputation, and the reference's pass."""
        return 2 + self._rematerialize + int(self.workload.is_rl and component.computes_logits)

    def _count_block_params(self, component: ComponentSpec) -> float:
        """Count one block's parameters on one device, once gathered."""
        shapes = get_param_shapes(self.workload.config) | dict(component.trainable_shapes)
        block = {name: shape[1:] for name, shape in shapes.items() if is_stacked(name)}
        return count_params(block) / self.mesh.shape["tensor"]

    def _count_embedding_params(self) -> int:
        return self._shard_size(self.workload.config.vocab_size) * self.workload.config.hidden_size

    def _count_matmul_params(self, component: ComponentSpec) -> float:
        head = self._count_embedding_params() if component.computes_logits else 0
        return component.num_layers * self._count_block_params(component) + head

    def _get_gathered_model_bytes(self, component: ComponentSpec) -> int:
        return int(self._count_matmul_params(component) * self._itemsize)

    def _get_gathered_layer_bytes(self, component: ComponentSpec) -> int:
        """Count two blocks and the embeddings; in full fine-tuning, their gradients too."""
        num_params = 2 * self._count_block_params(component)
        if self.mesh.shape["fsdp"] > 1 or component.is_fully_trained:
            num_params += self._count_embedding_params()
        return int(num_params * (self._itemsize + 8 * component.is_fully_trained))

    def _get_learning_bytes(self, component: ComponentSpec, num_sequences: int) -> dict[str, int]:
        config, itemsize = self.workload.config, self._itemsize
        num_tokens = num_sequences * component.max_length + component.prefix_length
        num_heads, hidden_size = self._shard_size(config.num_attention_heads), config.hidden_size
        head_sizes = (
            2 * (num_heads + self._shard_size(config.num_key_value_heads)) * config.head_dim
        )
        mlp_sizes = 2 * self._shard_size(config.intermediate_size)
        ranks = sum(x[1] for name, x in component.trainable_shapes.items() if "lora_a" in name)
        outputs = head_sizes + mlp_sizes + ranks + hidden_size * (1 + config.sandwich_norms)
        saved = 4 * hidden_size + (0 if self._rematerialize else itemsize * outputs)
        scores = 3 * 4 * num_heads * (component.prefix_length + component.max_length)
        transient = 3 * itemsize * outputs + 4 * 4 * hidden_size + scores
        activations = num_tokens * (component.num_layers * saved + transient)
        if component.computes_logits:
            num_rows = min(num_tokens, get_rows_per_logit_chunk(self.mesh, config.vocab_size))
            activations += 2 * 4 * num_rows * self._shard_size(config.vocab_size)
        gradients = self._count_sharded_bytes(component.trainable_shapes, 4)
        # In RL, the AR's gradients wait for the AV's.
        is_first = component is self.workload.components[0]
        accumulated = self.state_bytes["trained_weights"] if is_first else gradients
        # A micro-batch's gradients lie beside their sum. Compiled full fine-tunes need about one
        # more buffer of that size.
        return {
            "gradients": accumulated + gradients * (1 + component.is_fully_trained),
            "activations": activations,
            "gathered_weights": self._get_gathered_layer_bytes(component),
        }

    def _get_decoding_bytes(self, num_rows: int) -> dict[str, int]:
        av, config = self.workload.components[0], self.workload.config
        kv_size = 2 * av.num_layers * self._shard_size(config.num_key_value_heads) * config.head_dim
        weights = self._get_gathered_layer_bytes(av)
        return {
            # A cache is copied when it is resized.
            "kv_cache": int(1.5 * num_rows * av.max_length * kv_size * self._itemsize),
            "logits": 3 * 4 * num_rows * self._shard_size(config.vocab_size),
            "sampling_weights": self._get_gathered_model_bytes(av)
            if self.gather_to_sample
            else weights,
        }

    def _get_pass_flops(self, component: ComponentSpec) -> float:
        config = self.workload.config
        query_size = self._shard_size(config.num_attention_heads) * config.head_dim
        attention = 2 * query_size * (component.prefix_length + component.max_length)
        num_tokens = self.sequences_per_shard * component.max_length + component.prefix_length
        return (
            2
            * num_tokens
            * (self._count_matmul_params(component) + component.num_layers * attention)
        )

    def _get_tensor_parallel_bytes(self, component: ComponentSpec) -> float:
        """Tensor parallelism sums the outputs of each block's attention and MLP."""
        tensor = self.mesh.shape["tensor"]
        num_values = (
            self.sequences_per_shard * component.max_length * self.workload.config.hidden_size
        )
        return 2 * component.num_layers * 2 * self._itemsize * num_values * (tensor - 1) / tensor
