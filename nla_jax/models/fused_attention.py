"""Fused attention kernels: cuDNN on a GPU and splash on a TPU. Neither has run on its hardware.

For tests, a CPU runs splash in interpret mode and cuDNN's call through XLA. The kernels cannot
share keys between rows, so a prefix is repeated here; its gradient is still the sum over rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from nla_jax.models.attention import (
    NO_WINDOW,
    QUERY_CHUNK,
    REMAT_SAVE_NAME,
    Branches,
    KeyValues,
    concatenate_kv,
    make_attention_masks,
)
from nla_jax.models.config import ModelConfig
from nla_jax.models.hooks import PAD_POSITION
from nla_jax.runtime.config import Runtime
from nla_jax.runtime.platform import supports_cudnn_attention
from nla_jax.runtime.sharding import count_shards, get_platform, is_cpu_mesh, make_sharding

MIN_CUDNN_LENGTH = 128  # in shorter rows, repeating the prefix costs more than XLA's scores
MAX_CUDNN_HEAD_DIM = 128  # larger heads need Hopper or later
SPLASH_BLOCK_SIZES = (512, 256, 128)


def choose_kernel(
    config: ModelConfig, runtime: Runtime, length: int, is_packed: bool = False
) -> str:
    """Choose `xla`, `cudnn` or `splash` for rows of `length` tokens."""
    kernel = runtime.attention
    if kernel == "auto" and runtime.dtype == "bfloat16":
        if supports_cudnn_attention(runtime.mesh):
            is_supported = config.head_dim <= MAX_CUDNN_HEAD_DIM and config.head_dim % 8 == 0
            kernel = "cudnn" if is_supported and length >= MIN_CUDNN_LENGTH else "xla"
        elif get_platform(runtime.mesh) == "tpu":
            kernel = "splash" if config.head_dim % 128 == 0 and length > QUERY_CHUNK else "xla"
    # Splash's segment ids cannot show one prefix to several sequences.
    return "xla" if kernel == "auto" or (kernel == "splash" and is_packed) else kernel


def is_cudnn_forward(primitive: Any, *_: Any, **__: Any) -> bool:
    """A checkpoint policy that saves cuDNN's output with its softmax statistics."""
    return primitive.name.startswith("dot_product_attention_fwd")


def compute_fused_attention(
    kernel: str,
    queries: Float[Array, "B T N H"],
    sources: Sequence[KeyValues],
    window: Int[ArrayLike, ""],
    config: ModelConfig,
    runtime: Runtime,
    branches: Branches | None = None,
) -> Float[Array, "B T N H"]:
    """Compute `compute_attention` with `kernel`, for queries that are the last source's tokens."""
    mesh = runtime.mesh
    num_rows, length, num_heads, _ = queries.shape
    joined = concatenate_kv(sources, num_rows)
    keys = rearrange(joined.keys, "b k h s -> b s k h")
    values = rearrange(joined.values, "b k s h -> b s k h")
    # Repeat KV heads if the tensor axis does not divide `num_key_value_heads`.
    if keys.shape[2] % count_shards(mesh, "heads"):
        keys, values = (jnp.repeat(x, num_heads // x.shape[2], axis=2) for x in (keys, values))

    run: Callable[..., Array]
    if kernel == "cudnn":
        masks = make_attention_masks(sources[-1].positions, sources, window, branches)
        mask = jnp.concatenate(masks, axis=-1)
        run = partial(_run_cudnn, is_cpu_mesh(mesh))
    else:
        mask = joined.positions != PAD_POSITION
        run = partial(_run_splash, config, is_cpu_mesh(mesh))
    if mesh.size > 1:
        heads_spec = make_sharding(mesh, queries.shape, ("batch", None, "heads")).spec
        batch_spec = make_sharding(mesh, (num_rows,), ("batch",)).spec
        specs = (heads_spec, heads_spec, heads_spec, batch_spec, jax.P())
        run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=heads_spec, check_vma=False)
    operands = (x.astype(runtime.dtype) for x in (queries, keys, values))
    return run(*operands, mask, jnp.asarray(window))[:, :length]


def _run_cudnn(
    is_simulated: bool,
    queries: Float[Array, "B T N H"],
    keys: Float[Array, "B S K H"],
    values: Float[Array, "B S K H"],
    mask: Bool[Array, "B T S"],
    _window: Int[Array, ""],
) -> Float[Array, "B padded_T N H"]:
    mask = _pad(_pad(mask, 2), 2, axis=2)  # the backward pass needs even lengths
    mask = mask.at[:, :, 0].max(~mask.any(-1))  # a query with no keys could give NaN
    return jax.nn.dot_product_attention(
        _pad(queries, 2),
        _pad(keys, 2),
        _pad(values, 2),
        mask=mask[:, None],
        scale=1.0,
        is_causal=queries.shape[1] == keys.shape[1],
        implementation="xla" if is_simulated else "cudnn",
    )


def _run_splash(
    config: ModelConfig,
    is_simulated: bool,
    queries: Float[Array, "B T N H"],
    keys: Float[Array, "B S K H"],
    values: Float[Array, "B S K H"],
    is_token: Bool[Array, "B S"],
    window: Int[Array, ""],
) -> Float[Array, "B padded_T N H"]:
    """Splash's masks are static and go by column, so a row's tokens must be consecutive."""
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    num_queries, num_keys = queries.shape[1], keys.shape[1]
    prefix_length = num_keys - num_queries
    # Take the largest block that pads by at most a quarter.
    block = next((n for n in SPLASH_BLOCK_SIZES if -num_queries % n <= num_queries // 4), 128)
    block_sizes = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_q_dq=block,
        block_kv_dq=block,
    )
    segment_ids = is_token.astype(jnp.int32)
    segments = splash.SegmentIds(
        _pad(segment_ids[:, prefix_length:], block), _pad(segment_ids, block)
    )
    operands = [rearrange(_pad(x, block), "b t n h -> b n t h") for x in (queries, keys, values)]
    shape = (operands[0].shape[2], operands[1].shape[2])

    def attend_with_window(size: int) -> Array:
        mask = splash.LocalMask(shape, (min(size, sum(shape)) - 1, 0), prefix_length)
        masks = splash.MultiHeadMask([mask] * queries.shape[2])
        with jax.ensure_compile_time_eval():
            kernel = splash.make_splash_mha_single_device(
                masks, block_sizes=block_sizes, interpret=is_simulated
            )
        return jax.vmap(kernel)(*operands, segments)

    sizes = sorted({size if size and size < num_keys else NO_WINDOW for size in config.windows})
    branch = jnp.searchsorted(jnp.asarray(sizes), window)
    output = jax.lax.switch(branch, [partial(attend_with_window, size) for size in sizes])
    return checkpoint_name(rearrange(output, "b n t h -> b t n h"), REMAT_SAVE_NAME)


def _pad(array: Array, multiple: int, axis: int = 1) -> Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, padding)
