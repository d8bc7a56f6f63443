"""Accelerators, with their vendors' peak rates, and the names of their topologies."""

import re
from dataclasses import dataclass, replace

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from nla_jax.errors import InputError
from nla_jax.runtime import distributed
from nla_jax.runtime.environment import GPU_MEMORY_FRACTION
from nla_jax.runtime.sharding import MESH_AXES, get_device_memory

GIB = 2**30


@dataclass(frozen=True)
class Chip:
    platform: str
    kind: str  # as JAX names it
    memory: float  # bytes that JAX can use
    flops: float  # per second, in bfloat16
    bandwidth: float  # bytes per second, to its memory
    link: float  # bytes per second, to its neighbours
    interconnect_size: int = 2**20  # how many chips that link joins
    network: float = 0.0  # bytes per second, beyond those chips
    cores: int = 1  # per chip; the number in a topology's name counts cores

    def get_flops_per_second(self, dtype: str) -> float:
        """An accelerator takes six passes for an exact float32 matmul."""
        return self.flops / (1 if dtype == "bfloat16" or self.platform == "cpu" else 6)


CHIPS = {
    "v4": Chip("tpu", "TPU v4", 30.75 * GIB, 275e12, 1.2e12, 9e10, cores=2),
    "v5e": Chip("tpu", "TPU v5 lite", 15.75 * GIB, 197e12, 8.1e11, 9e10),
    "v5p": Chip("tpu", "TPU v5", 95 * GIB, 459e12, 2.76e12, 1.8e11, cores=2),
    "v6e": Chip("tpu", "TPU v6 lite", 31.25 * GIB, 918e12, 1.6e12, 1.8e11),
    "h100": Chip("gpu", "H100", GPU_MEMORY_FRACTION * 79 * GIB, 989e12, 3.35e12, 4.5e11, 8, 5e10),
    "h200": Chip("gpu", "H200", GPU_MEMORY_FRACTION * 140 * GIB, 989e12, 4.8e12, 4.5e11, 8, 5e10),
}
_DEFAULT_CHIPS = {
    "tpu": CHIPS["v5e"],
    "gpu": CHIPS["h100"],
    "cpu": Chip("cpu", "cpu", 0, 1e11, 2e10, 1e9),
}


@dataclass(frozen=True)
class Hardware:
    chip: Chip
    count: int

    @classmethod
    def from_topology(cls, topology: str) -> "Hardware":
        match = re.fullmatch(r"(\w+)-(\d{1,5})", topology.lower().replace("v5litepod", "v5e"))
        chip = CHIPS.get(match[1]) if match else None
        if not match or not chip or not int(match[2]) or int(match[2]) % chip.cores:
            raise InputError(
                f"{topology!r} is not a topology; write one of {', '.join(CHIPS)} and its size, "
                "as in v5e-256 or h100-8. The sizes of v4 and v5p count 2 cores a chip"
            )
        return cls(chip, int(match[2]) // chip.cores)

    @classmethod
    def from_devices(cls) -> "Hardware":
        device = jax.local_devices()[0]
        matching = (chip for chip in CHIPS.values() if chip.kind in device.device_kind)
        chip = max(
            matching, key=lambda chip: len(chip.kind), default=_DEFAULT_CHIPS[device.platform]
        )
        return cls(
            replace(chip, memory=min(distributed.all_gather_object(get_device_memory()))),
            jax.device_count(),
        )

    def make_mesh(self, data: int, fsdp: int, tensor: int) -> AbstractMesh:
        chip = self.chip
        device = AbstractDevice(device_kind=chip.kind, num_cores=chip.cores, platform=chip.platform)
        axis_types = (AxisType.Auto,) * 3
        return AbstractMesh((data, fsdp, tensor), MESH_AXES, axis_types, abstract_device=device)

    def get_link_bandwidth(self, span: int) -> float:
        """Return the bandwidth of a collective among chips within `span` consecutive ones."""
        return self.chip.link if span <= self.chip.interconnect_size else self.chip.network
