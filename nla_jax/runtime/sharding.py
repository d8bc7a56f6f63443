"""The device mesh, the one table from logical axes to mesh axes, and each process's rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from nla_jax.errors import InputError
from nla_jax.runtime.environment import get_host_memory

Axes = tuple[str | None, ...]
AnyMesh = Mesh | AbstractMesh  # an abstract mesh describes hardware that is not present

MESH_AXES = ("data", "fsdp", "tensor")
LOGICAL_AXES: dict[str | None, tuple[str, ...]] = {
    "batch": ("data", "fsdp"),
    "embed": ("fsdp",),
    "heads": ("tensor",),
    "mlp": ("tensor",),
    "vocab": ("tensor",),
    None: (),
}


def make_mesh(data: int | None = None, fsdp: int | None = None, tensor: int = 1) -> Mesh:
    """Create a mesh over the first `data * fsdp * tensor` devices.

    Args:
        data: Replicas of the weights. If omitted, it takes the remaining devices.
        fsdp: Shards of the weights. If omitted, it takes the remaining devices before `data`.
        tensor: Shards of the heads, the MLP and the vocabulary.

    Raises:
        InputError: If there are too few devices, or several processes would leave some unused.
    """
    num_available = jax.device_count()
    if fsdp is None:
        data = data or 1
        fsdp = max(1, num_available // (data * tensor))
    data = data or max(1, num_available // (fsdp * tensor))
    num_required = data * fsdp * tensor
    if num_required > num_available or (num_required < num_available and jax.process_count() > 1):
        raise InputError(
            f"the mesh data={data}, fsdp={fsdp}, tensor={tensor} needs {num_required} devices, "
            f"and there are {num_available}"
        )
    shape, devices = (data, fsdp, tensor), jax.devices()[:num_required]
    num_slices = len({getattr(device, "slice_index", 0) for device in devices})
    options = {"devices": devices, "allow_split_physical_axes": True}
    if devices[0].platform == "tpu" and num_slices == 1:
        grid = mesh_utils.create_device_mesh(shape, **options)  # type: ignore[arg-type]
    elif devices[0].platform == "tpu" and data % num_slices == 0:
        slice_shape = (data // num_slices, fsdp, tensor)
        grid = mesh_utils.create_hybrid_device_mesh(slice_shape, (num_slices, 1, 1), **options)  # type: ignore[arg-type]
    else:  # neighbours in this order share a host or a slice, which `tensor` needs most
        grid = np.reshape(devices, shape)
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * 3)


def make_host_mesh() -> Mesh:
    """Create a mesh of one CPU, for work that only moves weights between files."""
    return Mesh(np.array(jax.local_devices(backend="cpu")[:1]).reshape(1, 1, 1), MESH_AXES)


def get_platform(mesh: AnyMesh) -> str:
    if isinstance(mesh, Mesh):
        return mesh.devices.flat[0].platform
    return mesh.abstract_device.platform if mesh.abstract_device else "cpu"


def is_cpu_mesh(mesh: AnyMesh) -> bool:
    return get_platform(mesh) == "cpu"


def get_device_memory() -> int:
    """Return the bytes that JAX may use on one device. CPU devices share the host's memory."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return limit or get_host_memory() // jax.local_device_count()


def count_shards(mesh: AnyMesh, axis: str | None) -> int:
    return math.prod(mesh.shape[name] for name in LOGICAL_AXES[axis])


def count_local_shards(mesh: Mesh) -> int:
    """Count the shards of the batch axis that are on this process."""
    return len(get_process_shards(mesh).shards)


def make_sharding(mesh: AnyMesh, shape: Sequence[int], axes: Axes = ()) -> NamedSharding:
    """Shard the leading dimensions by `axes`; one that does not divide evenly is replicated."""
    spec = [
        LOGICAL_AXES[axis]
        if (count := count_shards(mesh, axis)) > 1 and size % count == 0
        else None
        for size, axis in zip(shape, axes, strict=False)
    ]
    return NamedSharding(mesh, PartitionSpec(*spec))


def constrain_sharding(array: jax.Array, mesh: AnyMesh, *axes: str | None) -> jax.Array:
    if mesh.size == 1:
        return array
    return jax.lax.with_sharding_constraint(array, make_sharding(mesh, array.shape, axes))


def put_with_sharding(value: Any, sharding: NamedSharding) -> jax.Array:
    """Transfer a value of which every process has a full copy."""
    if isinstance(value, jax.Array) or sharding.is_fully_addressable:
        return jax.device_put(value, sharding)
    # `device_put` would first broadcast it, to check that all copies are equal.
    return jax.make_array_from_callback(np.shape(value), sharding, np.asarray(value).__getitem__)


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Replicate values of which every process has a full copy."""
    return jax.tree.map(lambda x: put_with_sharding(x, make_sharding(mesh, np.shape(x))), tree)


@dataclass(frozen=True)
class ProcessShards:
    """The shards of a batch that are on this process's devices.

    Processes that differ only along `tensor` have the same shards; one of them is the writer.
    """

    shards: tuple[int, ...]
    index: int
    count: int
    is_writer: bool

    def get_row_indices(self, batch_size: int) -> np.ndarray:
        by_shard = np.arange(batch_size).reshape(len(self.shards) * self.count, -1)
        return by_shard[list(self.shards)].ravel()


@cache
def get_process_shards(mesh: Mesh) -> ProcessShards:
    num_shards = count_shards(mesh, "batch")
    shard_sets: dict[int, set[int]] = {}
    for (shard, _), device in np.ndenumerate(mesh.devices.reshape(num_shards, -1)):
        shard_sets.setdefault(device.process_index, set()).add(shard)
    by_process = {process: tuple(sorted(shards)) for process, shards in shard_sets.items()}
    groups, local_shards = sorted(set(by_process.values())), by_process[jax.process_index()]
    if {len(group) * len(groups) for group in groups} != {num_shards}:
        raise InputError(f"the mesh {dict(mesh.shape)} does not divide evenly among the processes")
    writer = min(process for process, shards in by_process.items() if shards == local_shards)
    is_writer = writer == jax.process_index()
    return ProcessShards(local_shards, groups.index(local_shards), len(groups), is_writer)


def shard_batch(tree: Any, mesh: Mesh) -> Any:
    """Join this process's rows with the other processes' into global arrays."""

    def join(rows: np.ndarray) -> jax.Array:
        shape = (len(rows) * get_process_shards(mesh).count, *rows.shape[1:])
        sharding = make_sharding(mesh, shape, ("batch",))
        return jax.make_array_from_process_local_data(sharding, rows, shape)

    return jax.tree.map(join, tree)


def get_local_rows(tree: Any, mesh: Mesh) -> Any:
    """Fetch this process's rows of global arrays to the host."""

    def fetch(array: jax.Array) -> np.ndarray:
        if array.is_fully_addressable:
            return np.asarray(array)
        array = jax.device_put(array, make_sharding(mesh, array.shape, ("batch",)))
        local_shards = {shard.index[0].start or 0: shard.data for shard in array.addressable_shards}
        return np.concatenate([np.asarray(local_shards[start]) for start in sorted(local_shards)])

    return jax.tree.map(fetch, tree)
