"""Runtime options: they change speed and memory, and results only by rounding."""

from dataclasses import dataclass
from typing import Literal, get_args

import jax
from jax.sharding import Mesh

from nla_jax.errors import InputError
from nla_jax.runtime.platform import (
    cpu_has_bfloat16,
    get_platform_profile,
    supports_cudnn_attention,
)
from nla_jax.runtime.sharding import (
    AnyMesh,
    get_device_memory,
    get_platform,
    make_mesh,
)

DtypeName = Literal["auto", "float32", "bfloat16"]
AttentionName = Literal["auto", "xla", "cudnn", "splash"]
WEIGHT_MEMORY_FRACTION = 0.6  # of a device's memory, when nothing trains
MIN_PARAMS_FOR_BFLOAT16 = 2**25  # on a CPU


@dataclass(frozen=True)
class Runtime:
    mesh: Mesh
    dtype: str = "float32"
    rematerialize: bool = False
    attention: str = "auto"
    gather_to_sample: bool = False  # memory allows decoding from a gathered copy of the weights

    @classmethod
    def choose(
        cls,
        dtype: str = "auto",
        mesh: AnyMesh | None = None,
        rematerialize: bool | None = None,
        attention: str = "auto",
        num_params: int = 0,
    ) -> "Runtime":
        """Resolve defaults for `dtype`, `mesh` and `rematerialize`.

        Args:
            dtype: A `DtypeName`.
            mesh: By default, the weights are split over as few devices as hold them.
            rematerialize: Whether the backward pass recomputes each block.
            attention: An `AttentionName`.
            num_params: How many parameters will be loaded.

        Raises:
            InputError: If an option is unknown, or the platform cannot run the attention kernel.
        """
        check_runtime_options(dtype, attention)
        platform = get_platform(mesh) if mesh else jax.default_backend()
        dtype = resolve_dtype(dtype, platform, num_params)
        if attention == "cudnn" and platform == "gpu" and dtype == "float32":
            raise InputError("attention=cudnn requires dtype=bfloat16, got float32")
        if {attention, platform} in ({"cudnn", "tpu"}, {"splash", "gpu"}):
            raise InputError(f"{attention} attention does not run on a {platform.upper()}")
        num_bytes = num_params * jax.numpy.dtype(dtype).itemsize
        devices_needed = num_bytes / (WEIGHT_MEMORY_FRACTION * get_device_memory())
        mesh = mesh or make_mesh(**choose_inference_mesh_shape(devices_needed, jax.device_count()))
        if attention == "cudnn" and platform == "gpu" and not supports_cudnn_attention(mesh):
            raise InputError("attention=cudnn requires an NVIDIA GPU of Ampere or later")
        if rematerialize is None:
            rematerialize = get_platform_profile(mesh).rematerialize
        num_copies = 1 + 1 / mesh.shape["fsdp"]
        gather = num_copies * devices_needed <= mesh.shape["tensor"]
        return cls(mesh, dtype, rematerialize, attention, gather)  # type: ignore[arg-type]


def check_runtime_options(dtype: str, attention: str) -> None:
    for name, value, allowed in (
        ("dtype", dtype, DtypeName),
        ("attention", attention, AttentionName),
    ):
        if value not in get_args(allowed):
            raise InputError(f"{name} must be one of {', '.join(get_args(allowed))}, not {value!r}")


def resolve_dtype(dtype: str, platform: str, num_params: int) -> str:
    """Resolve `auto` to bfloat16 wherever that is faster."""
    if dtype != "auto":
        return dtype
    is_faster = platform != "cpu" or (cpu_has_bfloat16() and num_params >= MIN_PARAMS_FOR_BFLOAT16)
    return "bfloat16" if is_faster else "float32"


def choose_inference_mesh_shape(devices_needed: float, num_devices: int) -> dict[str, int]:
    """Put each copy of the weights on as few devices as hold it, so decoding gathers none."""
    sizes = [size for size in (1, 2, 4, 8) if num_devices % size == 0]
    if tensor := next((size for size in sizes if size >= devices_needed), None):
        return {"data": num_devices // tensor, "fsdp": 1, "tensor": tensor}
    return {"data": 1, "fsdp": num_devices // sizes[-1], "tensor": sizes[-1]}
