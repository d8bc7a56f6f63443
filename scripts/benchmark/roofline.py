"""The work that a job requires, and the peak rates of this machine."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from nla_jax.models.config import ModelConfig
from nla_jax.models.lora import get_lora_shapes
from nla_jax.models.matmul import einsum_with_dtype
from nla_jax.models.params import PROJECTIONS, count_params, get_param_shapes
from nla_jax.runtime.platform import JitFunction


@dataclass(frozen=True)
class ModelSizes:
    """Counts the FLOPs of weight matmuls: 2 for each weight and token in each pass.

    Training has a backward pass for all weights, and one more for those that train: the adapters,
    or all of them if `lora_rank` is 0. Attention and rematerialization do not count.
    """

    config: ModelConfig
    layer: int
    dtype: str
    lora_rank: int = 0

    def count_av_flops(
        self, prompt_tokens: float, response_tokens: float, trains: bool = False
    ) -> float:
        blocks = self.config.num_hidden_layers * self._count_block_flops(trains)
        head = 2 * self._head_params * self._count_frozen_passes(trains)
        return blocks * (prompt_tokens + response_tokens) + head * response_tokens

    def count_ar_flops(self, num_tokens: float, trains: bool = False) -> float:
        """The last block runs almost only on the last token, so it does not count."""
        return self.layer * self._count_block_flops(trains) * num_tokens

    def count_decoding_bytes(self, num_steps: int) -> float:
        num_params = self.config.num_hidden_layers * self._block_params + self._head_params
        return num_steps * num_params * jnp.dtype(self.dtype).itemsize

    @property
    def _block_params(self) -> int:
        shapes = get_param_shapes(self.config)
        return count_params({name: shapes[f"{name}.weight"][1:] for name in PROJECTIONS})

    @property
    def _head_params(self) -> int:
        return self.config.vocab_size * self.config.hidden_size

    def _count_frozen_passes(self, trains: bool) -> int:
        if not trains:
            return 1
        return 2 if self.lora_rank else 3

    def _count_block_flops(self, trains: bool) -> int:
        """Inference can merge adapters, so they count only in training."""
        num_lora_params = count_params(get_lora_shapes(self.config, 1, self.lora_rank, PROJECTIONS))
        lora_flops = 6 * num_lora_params if trains else 0
        return 2 * self._block_params * self._count_frozen_passes(trains) + lora_flops


def measure_flops_per_second(dtype: str) -> float:
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square = jax.random.normal(jax.random.key(0), (size, size), dtype)
    return (
        2 * size**3 / _time_fastest(lambda x: einsum_with_dtype("bi,oi->bo", x, x, dtype), square)
    )


def measure_bytes_per_second() -> float:
    array = jnp.ones(2**26 if jax.default_backend() == "cpu" else 2**29, jnp.float32)
    return array.nbytes / _time_fastest(jnp.sum, array)


def _time_fastest(function: Callable[[Any], Any], array: jax.Array) -> float:
    jitted = JitFunction(function)
    return min(timeit.repeat(lambda: jitted(array).block_until_ready(), number=1, repeat=8))
