"""Compile the commands' programs for H100s on a machine without one, and estimate their speed.

It needs `jax[cuda13]` 0.11. Every speed here is an upper bound; see `hlo_cost`.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from benchmark.hlo_cost import (
    BYTES_PER_SECOND,
    FLOPS_PER_SECOND,
    ControlFlow,
    estimate_kernel_seconds,
)
from benchmark.programs import PROMPTS, Program, ProgramBuilder, plan_stage
from benchmark.roofline import ModelSizes
from nla_jax.gcg.config import SearchConfig, get_rows_per_pass
from nla_jax.gcg.packing import SUFFIXES_PER_ROW
from nla_jax.inference.batching import round_to_bucket
from nla_jax.inference.generation import get_cache_capacities, get_shrunk_sizes
from nla_jax.models.sequence_packing import PackingShape, assign_rows
from nla_jax.models.transformer import should_share_prefix
from nla_jax.planning.cost_model import CostModel
from nla_jax.runtime.config import Runtime
from nla_jax.runtime.platform import get_compiler_options, get_platform_profile
from nla_jax.runtime.sharding import MESH_AXES, count_shards
from nla_jax.training.config import load_config

MIN_MATMUL_FRACTION = 0.7
NUM_KERNELS_REPORTED = 24
PLAIN_SAMPLING = {"sample_tokens": 1}  # the branch for a temperature with no filter
# Autotuning and CUB's sort both query a device while compiling.
_DEVICELESS_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}
# An H100 SXM, as XLA's `GpuTargetConfigProto` describes it.
_H100_TARGET = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.10.0" cub_version: "3.1.2"
}
"""


@dataclass(frozen=True)
class Workload:
    """One call of a program.

    Attributes:
        amount: The tokens, rows or steps that it completes, in `unit`.
        required_seconds: The time of the weight matmuls that the job needs, on one device.
        planned_bytes: The planner's estimate of the program's peak memory.
    """

    program: Program
    control_flow: ControlFlow
    amount: float
    unit: str
    required_seconds: float
    planned_bytes: int | None = None


def make_h100_mesh(data: int = 1, fsdp: int = 1, tensor: int = 1) -> Mesh:
    count = data * fsdp * tensor
    topology = f"1x{max(1, count // 8)}x{min(count, 8)}"
    description = topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100_TARGET, topology=topology
    )
    devices: np.ndarray = np.array(description.devices).reshape(data, fsdp, tensor)
    return Mesh(devices, MESH_AXES, axis_types=(AxisType.Auto,) * 3)


def make_explain_workload(num_rows: int, length: int = 150) -> Workload:
    builder = _make_inference_builder("kitft/qwen2.5-7b-L20")
    steps = _count_decode_steps(builder, np.full(num_rows, length), round_to_bucket(length))
    sizes = _get_sizes(builder)
    flops = sizes.count_av_flops(
        PROMPTS.av_prefix + num_rows * (PROMPTS.av_suffix - 1), num_rows * length
    )
    return Workload(
        builder.build_explain(num_rows, length),
        ControlFlow({"decode_loop": steps}, PLAIN_SAMPLING),
        num_rows * length,
        "tokens/s",
        max(_get_seconds(flops), sizes.count_decoding_bytes(length) / BYTES_PER_SECOND),
    )


def make_extraction_workload(length: int = 1024, num_positions: int = 16) -> Workload:
    builder = _make_inference_builder("kitft/qwen2.5-7b-L20")
    num_rows = get_platform_profile(builder.runtime.mesh).tokens_per_batch // length
    program = builder.build_extraction(num_rows, length, num_positions)
    flops = _get_sizes(builder).count_ar_flops(num_rows * length)
    return Workload(program, ControlFlow(), num_rows * length, "tokens/s", _get_seconds(flops))


def make_search_workload(length: int = 160) -> Workload:
    """Swaps are uniform over the text, and every candidate needs the AV."""
    builder, search = _make_inference_builder("kitft/gemma3-12b-L32"), SearchConfig()
    mesh, sizes = builder.runtime.mesh, _get_sizes(builder)
    num_searches = get_platform_profile(mesh).gcg_searches
    columns = np.random.default_rng(0).integers(length, size=(num_searches, search.candidates))
    trip_counts = {}
    for scope, row_length in (
        ("ar_candidates", length + PROMPTS.ar_suffix),
        ("av_candidates", length),
    ):
        num_rows = get_rows_per_pass(mesh, search.candidates, row_length)
        shape = PackingShape(num_rows, row_length, SUFFIXES_PER_ROW)
        trip_counts[scope] = [_count_microbatches(row_length - columns, shape)]
    num_tokens = search.steps * (2 * num_searches * length + (length - columns).sum())
    flops = sizes.count_ar_flops(num_tokens) + sizes.count_av_flops(0, num_tokens)
    program = builder.build_search(num_searches, length)
    return Workload(
        program,
        ControlFlow(trip_counts),
        num_searches * search.steps,
        "steps/s",
        _get_seconds(flops),
    )


def make_sft_workload(recipe: str, topology: str, stage: str, length: int = 150) -> Workload:
    """The plan is for rows of `length`, so that its memory is comparable with the program's."""
    builder, costs = _make_training_builder(recipe, topology, stage, f"av.max_new_tokens={length}")
    num_rows, sizes = costs.workload.batch_size, _get_sizes(builder, costs)
    program, shape = builder.build_sft(costs, np.full(num_rows, length))
    lengths = np.full((1, costs.sequences_per_shard), length + PROMPTS.av_suffix - 1)
    flops = sizes.count_av_flops(
        PROMPTS.av_prefix + num_rows * (PROMPTS.av_suffix - 1), num_rows * length, True
    )
    if stage == "ar_sft":
        lengths = _get_ar_lengths(builder, costs, np.full_like(lengths, length))
        flops = sizes.count_ar_flops(num_rows * (length + PROMPTS.ar_suffix), True)
    is_single = shape.always_holds(lengths.shape[1], lengths.max())
    control_flow = ControlFlow(
        {"microbatch_loop": [] if is_single else [_count_microbatches(lengths, shape)]}
    )
    return Workload(
        program,
        control_flow,
        num_rows,
        "rows/s",
        _get_seconds(flops) / costs.mesh.size,
        _get_planned_bytes(costs),
    )


def make_grpo_workload(recipe: str, topology: str, length_range: tuple[int, int]) -> Workload:
    builder, costs = _make_training_builder(recipe, topology, "rl")
    mesh, plan, sizes = builder.runtime.mesh, costs.microbatches, _get_sizes(builder, costs)
    max_new_tokens, workload = builder.config.av.max_new_tokens, costs.workload
    num_rollouts = workload.batch_size * workload.group_size
    lengths = np.zeros(plan.padded_batch_size * workload.group_size, int)
    lengths[:num_rollouts] = np.random.default_rng(0).integers(
        *length_range, num_rollouts, endpoint=True
    )
    by_shard = lengths.reshape(count_shards(mesh, "batch"), -1)
    sampling_batches = np.split(by_shard, plan.num_sampling_batches, axis=1)
    steps = np.mean([_count_decode_steps(builder, x, max_new_tokens) for x in sampling_batches], 0)

    num_microbatches = []
    for extra in (_get_ar_lengths(builder, costs, np.array(0)), PROMPTS.av_suffix - 1):
        shape = plan.get_packing_shape(mesh, int(max_new_tokens + extra))
        if not shape.always_holds(by_shard.shape[1], max_new_tokens + extra):
            num_microbatches.append(_count_microbatches((by_shard + extra) * (by_shard > 0), shape))
    num_prompt_tokens = PROMPTS.av_prefix + workload.batch_size * (PROMPTS.av_suffix - 1)
    flops = (
        2 * sizes.count_av_flops(num_prompt_tokens, lengths.sum())  # sampling, and the reference
        + sizes.count_av_flops(num_prompt_tokens, lengths.sum(), True)
        + sizes.count_ar_flops(lengths.sum() + num_rollouts * PROMPTS.ar_suffix, True)
    )
    return Workload(
        builder.build_grpo(costs, lengths),
        ControlFlow({"decode_loop": steps, "microbatch_loop": num_microbatches}, PLAIN_SAMPLING),
        num_rollouts,
        "rollouts/s",
        _get_seconds(flops) / mesh.size,
        _get_planned_bytes(costs),
    )


# Each row's workload, and its target rate.
ROWS: dict[str, tuple[Callable[[], Workload], float | None]] = {
    "explain-512": (partial(make_explain_workload, 512), 32_000),
    "explain-1": (partial(make_explain_workload, 1), 170),
    "av_sft-64": (partial(make_sft_workload, "easynla/qwen2.5-7b-L20", "h100-1", "av_sft"), 105),
    "ar_sft-64": (partial(make_sft_workload, "easynla/qwen2.5-7b-L20", "h100-1", "ar_sft"), None),
    "grpo-2048": (partial(make_grpo_workload, "easynla/qwen3-8b-L24", "h100-1", (100, 200)), 38),
    "grpo_full-1024": (
        partial(make_grpo_workload, "kitft/qwen2.5-7b-L20", "h100-8", (120, 150)),
        None,
    ),
    "gcg-4": (make_search_workload, None),
    "extract-8": (make_extraction_workload, None),
}


def estimate_row(name: str) -> dict[str, Any]:
    make_workload, target = ROWS[name]
    return {"name": name} | estimate_workload(make_workload(), target)


def estimate_workload(workload: Workload, target: float | None = None) -> dict[str, Any]:
    start = time.perf_counter()
    options = get_compiler_options("gpu") | _DEVICELESS_OPTIONS
    compiled = workload.program.trace().lower().compile(options)
    compile_seconds = time.perf_counter() - start
    kernels = estimate_kernel_seconds(compiled.as_text(), workload.control_flow)
    total_seconds = sum(kernels.values())
    slowest = sorted(kernels, key=kernels.__getitem__, reverse=True)[:NUM_KERNELS_REPORTED]
    seconds_by_kind: dict[str, float] = defaultdict(float)
    for kernel, seconds in kernels.items():
        seconds_by_kind[kernel.kind] += seconds
    rate, matmul_fraction = (
        workload.amount / total_seconds,
        workload.required_seconds / total_seconds,
    )
    memory = compiled.memory_analysis()
    peak_bytes = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    peak_bytes += memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "estimate": "upper bound",
        "value": rate,
        "unit": workload.unit,
        "target": target,
        "matmul_fraction": matmul_fraction,
        "met": bool(rate >= target if target else matmul_fraction >= MIN_MATMUL_FRACTION),
        "seconds": total_seconds,
        "seconds_by_kind": dict(seconds_by_kind),
        "slowest_kernels": {" ".join(kernel): kernels[kernel] for kernel in slowest},
        "peak_gib": peak_bytes / 2**30,
        "planned_gib": workload.planned_bytes and workload.planned_bytes / 2**30,
        "compile_seconds": compile_seconds,
    }


def _make_inference_builder(recipe: str) -> ProgramBuilder:
    return ProgramBuilder(load_config(Path(recipe)), Runtime.choose(mesh=make_h100_mesh()))


def _make_training_builder(
    recipe: str, topology: str, stage: str, *overrides: str
) -> tuple[ProgramBuilder, CostModel]:
    config, costs = plan_stage(recipe, topology, stage, *overrides)
    return ProgramBuilder.for_stage(config, costs, make_h100_mesh(**costs.mesh.shape)), costs


def _get_sizes(builder: ProgramBuilder, costs: CostModel | None = None) -> ModelSizes:
    config, lora = builder.model_config, builder.config.av.lora
    lora_rank = lora.rank if lora and costs else 0
    return ModelSizes(config, builder.config.get_layer(config), "bfloat16", lora_rank)


def _get_seconds(flops: float) -> float:
    return flops / FLOPS_PER_SECOND["bf16"]


def _get_planned_bytes(costs: CostModel) -> int:
    """Leave out what the step does not hold: validation, and the frozen copy of the AR."""
    phases = (
        sum(kinds.values()) for name, kinds in costs.phase_bytes.items() if name != "validation"
    )
    frozen_ar = costs.get_copy_bytes(costs.workload.components[-1]) if costs.workload.is_rl else 0
    return sum(costs.state_bytes.values()) - frozen_ar + max(phases)


def _get_ar_lengths(builder: ProgramBuilder, costs: CostModel, lengths: np.ndarray) -> np.ndarray:
    model = builder.make_adapted_model(costs.workload.components[-1])
    num_rows = costs.microbatches.padded_batch_size * costs.workload.group_size
    is_shared = should_share_prefix(model, PROMPTS.ar_prefix, num_rows)
    return lengths + PROMPTS.ar_suffix + (0 if is_shared else PROMPTS.ar_prefix)


def _count_microbatches(lengths_by_shard: np.ndarray, shape: PackingShape) -> int:
    _, slot_lengths = jax.vmap(partial(assign_rows, shape=shape))(
        jax.numpy.asarray(lengths_by_shard)
    )
    return int((slot_lengths[:, :: shape.num_rows, 0] > 0).sum(1).max())


def _count_decode_steps(
    builder: ProgramBuilder, lengths: np.ndarray, max_new_tokens: int
) -> list[int]:
    """Return the trip count of each decode loop: one for each cache size and each batch size."""
    descending = -np.sort(-np.atleast_2d(lengths), axis=1)
    num_rows, prompt_length = descending.shape[1], PROMPTS.av_suffix
    if num_rows == 1:
        prompt_length += PROMPTS.av_prefix
    # A loop ends when at most `size` rows of each shard run. The prefill gives the first token.
    ends = [max(0, descending[:, size].max() - 1) for size in get_shrunk_sizes(num_rows)]
    capacities = get_cache_capacities(builder.runtime.mesh, num_rows, prompt_length, max_new_tokens)
    growth_ends = [min(ends[0], capacity - prompt_length) for capacity in capacities[:-1]]
    return np.diff([0, *growth_ends, *ends]).tolist()
