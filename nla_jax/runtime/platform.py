"""Everything that is tuned per platform: batch sizes, kernel choices and compiler options.

No value here changes a result by more than rounding. The CPU's values are measured. The GPU's come
from programs compiled for an H100 and the TPU's from its specifications; neither has been timed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
from jax.sharding import Mesh

from nla_jax.runtime.sharding import AnyMesh, get_platform

AMPERE = 8.0  # the first compute capability with bfloat16 tensor cores


@dataclass(frozen=True)
class PlatformProfile:
    """Tuning constants. Token and row counts are per data shard."""

    # Inference
    tokens_per_batch: int  # in a forward pass without gradients
    tokens_per_patch_batch: int
    decode_rows: int
    short_decode_rows: int  # for rows of at most `SHORT_DECODE_TOKENS`
    decode_queue_factor: int  # rows queued per cache row; above 1, finished rows are refilled
    cache_read_sizes: int  # each size compiles decode attention once more
    cache_growth_steps: int  # each step compiles the decode loop once more
    threshold_bits_per_pass: int  # of the top-k and top-p search over the vocabulary
    # Training
    max_microbatch_tokens: int  # larger micro-batches are no faster
    packed_row_length: int  # longer rows pack more densely, and spend more on attention
    rematerialize: bool  # where no plan decides
    # Model
    matmul_alignment: int  # of cache sizes and packed row lengths
    tokens_per_weight_read: int  # a matmul over this many takes as long as reading its weights
    logits_per_chunk: int
    min_rows_per_logit_chunk: int  # with fewer, reading the output layer outweighs the matmul
    narrow_matmul_outputs: bool  # whether projections write the compute dtype instead of float32
    fuse_projections: bool  # whether decoding runs QKV, and gate and up, as one matmul each
    # GCG and studies
    gcg_searches: int
    gcg_tokens_per_pass: int
    study_chunk_factor: int


SHORT_DECODE_TOKENS = 64
_TPU = PlatformProfile(
    tokens_per_batch=8192,
    tokens_per_patch_batch=2**14,
    decode_rows=512,
    short_decode_rows=512,
    decode_queue_factor=1,
    cache_read_sizes=6,
    cache_growth_steps=1,
    matmul_alignment=1,
    threshold_bits_per_pass=3,
    max_microbatch_tokens=16384,
    packed_row_length=576,
    rematerialize=True,
    tokens_per_weight_read=256,
    logits_per_chunk=2**24,
    min_rows_per_logit_chunk=640,  # v5e reaches its peak rate at 243 rows, and v6e at 574
    narrow_matmul_outputs=True,
    fuse_projections=True,
    gcg_searches=4,
    gcg_tokens_per_pass=2048,
    study_chunk_factor=4,
)
PLATFORM_PROFILES = {
    "tpu": _TPU,
    "gpu": replace(
        _TPU,
        decode_queue_factor=4,
        cache_read_sizes=1,  # cuBLAS reads a whole layer in place, but a part of one is copied
        cache_growth_steps=3,
        matmul_alignment=8,  # cuBLAS copies other sizes, to pad them
        rematerialize=False,
        logits_per_chunk=2**27,
        min_rows_per_logit_chunk=512,
    ),
    # A CPU reaches its peak rate on few tokens, and small batches stay in its caches.
    "cpu": replace(
        _TPU,
        tokens_per_batch=768,
        tokens_per_patch_batch=2**12,
        decode_rows=64,
        short_decode_rows=256,
        threshold_bits_per_pass=1,
        max_microbatch_tokens=768,
        packed_row_length=192,
        rematerialize=False,
        tokens_per_weight_read=96,
        min_rows_per_logit_chunk=1,
        narrow_matmul_outputs=False,
        fuse_projections=False,  # fused decoding is at least 10% slower in float32
        gcg_searches=1,
        gcg_tokens_per_pass=512,
        study_chunk_factor=1,
    ),
}


def get_platform_profile(mesh: AnyMesh) -> PlatformProfile:
    return PLATFORM_PROFILES[get_platform(mesh)]


@cache
def cpu_has_bfloat16() -> bool:
    from numpy._core._multiarray_umath import __cpu_features__

    return bool(__cpu_features__.get("AVX512BF16"))


def supports_cudnn_attention(mesh: AnyMesh) -> bool:
    """Return whether the mesh has NVIDIA GPUs that run cuDNN attention in bfloat16."""
    if get_platform(mesh) != "gpu":
        return False
    if not isinstance(mesh, Mesh):  # the planner's GPUs are all Hopper
        return True
    return is_ampere_or_later(mesh.devices.flat[0].compute_capability)


def is_ampere_or_later(compute_capability: str) -> bool:
    # AMD's capabilities start with "gfx".
    return compute_capability[0].isdigit() and float(compute_capability) >= AMPERE


def get_compiler_options(platform: str) -> dict[str, Any]:
    if platform == "cpu" and cpu_has_bfloat16():
        # This pass converts a whole weight stack or KV cache to float32 to take one slice of it.
        return {"xla_disable_hlo_passes": "float-normalization-bf16"}
    if platform == "gpu":
        # With either of these, each layer's weights are copied before their matmul.
        return {"xla_gpu_enable_triton_gemm": False, "xla_gpu_dot_merger_threshold_mb": 0}
    return {}


class JitFunction:
    """`jax.jit` with the platform's compiler options. It cannot be called inside another `jit`."""

    def __init__(self, function: Callable[..., Any], **jit_options: Any) -> None:
        self._function = function
        self._jit_options = jit_options
        self._jitted: dict[str, Any] = {}

    def get_jitted(self, platform: str | None = None) -> Any:
        """Return the jitted function for `platform`, by default that of the default backend."""
        platform = platform or jax.default_backend()  # not at import, since it starts the backend
        if platform not in self._jitted:
            self._jitted[platform] = jax.jit(
                self._function, compiler_options=get_compiler_options(platform), **self._jit_options
            )
        return self._jitted[platform]

    def __call__(self, *arguments: Any) -> Any:
        return self.get_jitted()(*arguments)
