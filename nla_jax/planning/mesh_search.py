"""Choose the fastest mesh, micro-batches and rematerialization that fit in memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from jax.sharding import AbstractMesh

from nla_jax.arithmetic import ceil_divide
from nla_jax.errors import InputError
from nla_jax.planning.cost_model import CostModel, StageWorkload
from nla_jax.planning.hardware import Hardware
from nla_jax.planning.microbatching import MicrobatchPlan
from nla_jax.runtime.platform import get_platform_profile
from nla_jax.runtime.sharding import count_shards

USABLE_MEMORY_FRACTION = 0.9  # the rest covers fragmentation and the estimate's error
MAX_TENSOR_SIZE = 16


@dataclass(frozen=True)
class BatchLimits:
    """The user's choices for one stage. Sizes are in rows or prompts on each shard."""

    micro_batch: int | None = None
    sampling_batch: int | None = None
    rematerialize: bool | None = None


@dataclass(frozen=True)
class ParallelismPlan:
    mesh: AbstractMesh
    stages: Mapping[str, CostModel]

    @property
    def fits(self) -> bool:
        return all(map(fits_in_memory, self.stages.values()))

    @property
    def peak_bytes(self) -> int:
        return max((costs.peak_bytes for costs in self.stages.values()), default=0)

    @property
    def seconds(self) -> float:
        return sum(sum(costs.seconds.values()) for costs in self.stages.values())


def fits_in_memory(costs: CostModel) -> bool:
    return costs.peak_bytes <= USABLE_MEMORY_FRACTION * costs.hardware.chip.memory


def choose_parallelism(
    stages: Sequence[tuple[StageWorkload, BatchLimits]],
    hardware: Hardware,
    requested_sizes: Mapping[str, int | None],
) -> ParallelismPlan:
    """Return the fastest plan that fits or, if none does, the smallest.

    Args:
        stages: Each training stage, with the user's limits.
        hardware: The devices to plan for.
        requested_sizes: The mesh axes, with None where the user gave no size.

    Raises:
        InputError: If no mesh of the devices has `requested_sizes`.
    """
    num_heads = stages[0][0].config.num_attention_heads if stages else 1
    plans = [
        ParallelismPlan(
            mesh, {x.stage: _plan_stage(x, limits, hardware, mesh) for x, limits in stages}
        )
        for mesh in _list_meshes(hardware, requested_sizes, num_heads)
    ]
    if not plans:
        sizes = ", ".join(f"{axis}={size}" for axis, size in requested_sizes.items() if size)
        raise InputError(f"a mesh with {sizes} cannot be made of {hardware.count} devices")
    if fitting := [plan for plan in plans if plan.fits]:
        return min(fitting, key=lambda plan: plan.seconds)
    return min(plans, key=lambda plan: plan.peak_bytes)


def _list_meshes(
    hardware: Hardware, requested_sizes: Mapping[str, int | None], num_heads: int
) -> Iterator[AbstractMesh]:
    data, fsdp, tensor = requested_sizes.values()
    if data and fsdp:  # such a mesh may leave devices unused
        if data * fsdp * (tensor or 1) <= hardware.count:
            yield hardware.make_mesh(data, fsdp, tensor or 1)
        return
    divisors = [size for size in range(1, hardware.count + 1) if hardware.count % size == 0]
    max_tensor = min(MAX_TENSOR_SIZE, hardware.chip.interconnect_size)
    tensor_sizes = [size for size in divisors if size <= max_tensor and num_heads % size == 0]
    for tensor_size, fsdp_size in product(
        [tensor] if tensor else tensor_sizes, [fsdp] if fsdp else divisors
    ):
        data_size, remainder = divmod(hardware.count, tensor_size * fsdp_size)
        if not remainder and data in (None, data_size):
            yield hardware.make_mesh(data_size, fsdp_size, tensor_size)


def _plan_stage(
    workload: StageWorkload, limits: BatchLimits, hardware: Hardware, mesh: AbstractMesh
) -> CostModel:
    num_shards, group_size = count_shards(mesh, "batch"), workload.group_size
    rows_per_shard = ceil_divide(workload.batch_size, num_shards)
    max_tokens = get_platform_profile(mesh).max_microbatch_tokens
    max_size = max(1, max_tokens // workload.components[0].max_length)
    microbatch_sizes = _list_sizes(min(rows_per_shard * group_size, max_size))
    if limits.micro_batch:
        microbatch_sizes = [limits.micro_batch * group_size]
    sampling_sizes = _list_sizes(rows_per_shard) if workload.is_rl else [rows_per_shard]
    if limits.sampling_batch:
        sampling_sizes = [limits.sampling_batch]
    policies = [False, True] if limits.rematerialize is None else [limits.rematerialize]

    def make_costs(size: int, remat: bool, sampling_size: int, gather: bool) -> CostModel:
        plan = MicrobatchPlan.create(
            workload.batch_size,
            num_shards,
            size,
            sampling_size,
            group_size=group_size,
            rematerialize=remat,
        )
        if not workload.is_rl and not limits.micro_batch:  # SFT rows may be longer or shorter
            plan = replace(
                plan, max_tokens=plan.microbatch_size * workload.components[0].max_length
            )
        return CostModel(workload, hardware, mesh, plan, gather)

    # Sampling and learning do not overlap, so each is chosen with the other at its smallest.
    learning = (microbatch_sizes[-1], policies[-1])
    sampling = _select_best(
        {
            option: make_costs(*learning, *option)
            for option in product(sampling_sizes, [True, False] if workload.is_rl else [False])
        }
    )
    options = {
        option: make_costs(*option, *sampling) for option in product(microbatch_sizes, policies)
    }
    return options[_select_best(options)]


def _select_best(options: Mapping[tuple[int, bool], CostModel]) -> tuple[int, bool]:
    if fitting := [option for option, costs in options.items() if fits_in_memory(costs)]:
        return min(fitting, key=lambda option: sum(options[option].seconds.values()))
    return min(options, key=lambda option: options[option].peak_bytes)


def _list_sizes(largest: int) -> list[int]:
    """List `largest` divided by 1, 2, 3, 4, 6, 8, 12 and so on, down to 1."""
    divisors = (base << n for n in range(largest.bit_length() + 1) for base in (1, 3))
    return sorted({ceil_divide(largest, divisor) for divisor in divisors}, reverse=True)
