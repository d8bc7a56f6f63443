"""Matmuls in the compute dtype, with operands laid out for each platform's kernels."""

import re
from functools import partial

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from nla_jax.runtime.config import Runtime
from nla_jax.runtime.sharding import get_platform

MAX_ROWS_FOR_SWAPPED_OPERANDS = 64
MIN_WEIGHTS_FOR_DUPLICATED_ROW = 2**20


def apply_linear(
    inputs: Float[Array, "B in"],
    weight: Float[Array, "out in"],
    runtime: Runtime,
    narrow: bool = False,
) -> Float[Array, "B out"]:
    """Compute `inputs @ weight.T` in the runtime's dtype.

    Args:
        inputs: The rows to project.
        weight: A matrix in Hugging Face's layout.
        runtime: Gives the compute dtype and the platform.
        narrow: Whether the result may have the compute dtype instead of float32.
    """
    platform, dtype, num_rows = get_platform(runtime.mesh), runtime.dtype, len(inputs)
    if platform == "cpu" and dtype == "float32" and 1 < num_rows <= MAX_ROWS_FOR_SWAPPED_OPERANDS:
        # The kernel repacks its right operand, which should be the small one.
        return jax.lax.optimization_barrier(einsum_with_dtype("oi,bi->ob", weight, inputs, dtype)).T
    is_large_bfloat16 = weight.itemsize == 2 and weight.size > MIN_WEIGHTS_FOR_DUPLICATED_ROW
    if platform == "cpu" and num_rows == 1 and is_large_bfloat16:
        # There is no bfloat16 kernel for one row, and a float32 copy would not fit the cache.
        duplicated = apply_cpu_fusion_barrier(jnp.tile(inputs, (2, 1)))
        outputs = einsum_with_dtype("bi,oi->bo", duplicated, weight, dtype)
        return apply_cpu_fusion_barrier(outputs)[:1]
    if platform == "gpu" and num_rows == 1:
        # As a dot, this would first write the whole matrix in float32.
        row, weight = (x.astype(dtype).astype(jnp.float32) for x in (inputs, weight))
        return jnp.sum(row * weight, axis=1)[None]
    return einsum_with_dtype("bi,oi->bo", inputs, weight, dtype, narrow)


@partial(jax.custom_vjp, nondiff_argnums=(0, 3, 4))
def einsum_with_dtype(
    equation: str, left: Array, right: Array, dtype: str, narrow: bool = False
) -> Array:
    """Contract two operands in `dtype`, accumulating in float32.

    Args:
        equation: An einsum with one contracted axis, and any batch axes first.
        left: The first operand.
        right: The second operand.
        dtype: The operands are cast to it. `float32` uses the highest precision on every chip.
        narrow: Whether to write the result, and the gradients of operands that have `dtype`, in
            `dtype` instead of float32.
    """
    left_axes, right_axes, output_axes = re.split(",|->", equation)
    left, right = left.astype(dtype), right.astype(dtype)
    einsum = partial(
        jnp.einsum,
        precision=jax.lax.Precision.HIGHEST if dtype == "float32" else None,
        preferred_element_type=dtype if narrow else jnp.float32,
    )
    if left.ndim > 2:
        left, right = apply_cpu_fusion_barrier(left), apply_cpu_fusion_barrier(right)
    if left_axes[-1] not in output_axes:
        return einsum(equation, left, right)

    # The CPU's fast kernels contract the left operand's last axis. The barriers keep the compiler
    # from undoing the transposition.
    if right.size < left.size:
        left, right, left_axes, right_axes = right, left, right_axes, left_axes
    if left_axes[-1] in output_axes:
        left = apply_cpu_fusion_barrier(left.mT)
        left_axes = left_axes[:-2] + left_axes[-1] + left_axes[-2]
    kernel_axes = left_axes[:-1] + next(axis for axis in right_axes if axis not in left_axes)
    output = apply_cpu_fusion_barrier(
        einsum(f"{left_axes},{right_axes}->{kernel_axes}", left, right)
    )
    return output if kernel_axes == output_axes else output.mT


def _einsum_forward(
    equation: str, left: Array, right: Array, dtype: str, narrow: bool
) -> tuple[Array, tuple[Array, Array]]:
    return einsum_with_dtype(equation, left, right, dtype, narrow), (left, right)


def _einsum_backward(
    equation: str, dtype: str, narrow: bool, operands: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    """Keep the backward matmuls in `dtype`. JAX's own rule would cast the weights to float32."""
    left, right = operands
    left_axes, right_axes, output_axes = re.split(",|->", equation)

    def contract(equation: str, first: Array, second: Array, primal: Array) -> Array:
        is_narrow = narrow and primal.dtype == dtype
        return einsum_with_dtype(equation, first, second, dtype, is_narrow).astype(primal.dtype)

    return (
        contract(f"{output_axes},{right_axes}->{left_axes}", cotangent, right, left),
        contract(f"{left_axes},{output_axes}->{right_axes}", left, cotangent, right),
    )


einsum_with_dtype.defvjp(_einsum_forward, _einsum_backward)


def apply_gpu_fusion_barrier(array: Array, runtime: Runtime) -> Array:
    """Keep XLA from running a matmul twice: once for its consumer, and once to save its output."""
    return jax.lax.optimization_barrier(array) if get_platform(runtime.mesh) == "gpu" else array


def apply_cpu_fusion_barrier(array: Array) -> Array:
    """Make the CPU compiler materialize `array` and fuse nothing across it."""
    # The extra axis resets the layout; transposed bfloat16 would otherwise be cast to float32.
    return jax.lax.platform_dependent(
        array,
        cpu=lambda x: jax.lax.optimization_barrier(x.reshape(1, *x.shape)).reshape(x.shape),
        default=lambda x: x,
    )
