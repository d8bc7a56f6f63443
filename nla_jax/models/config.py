"""The hyperparameters that define a decoder architecture."""

import math
from dataclasses import dataclass, fields
from itertools import zip_longest
from typing import Literal

import numpy as np
from jaxtyping import Float

from nla_jax.errors import InputError

_NON_BLOCK_FIELDS = ("vocab_size", "num_tokens", "tie_word_embeddings", "max_position_embeddings")
_PER_BLOCK_FIELDS = ("ropes", "windows")


@dataclass(frozen=True)
class RopeConfig:
    """Rotary position embedding parameters.

    Attributes:
        theta: The base of the geometric series of frequencies.
        factor: Divides every frequency, or only the low ones with `llama3_bands` or `yarn_ramp`.
        llama3_bands: Llama 3's low and high frequency factors, and its original context length.
        yarn_ramp: The frequency indices between which YaRN goes from unscaled to fully scaled.
        attention_factor: Multiplies the cosines and sines.
    """

    theta: float
    factor: float = 1.0
    llama3_bands: tuple[float, float, int] | None = None
    yarn_ramp: tuple[float, float] | None = None
    attention_factor: float = 1.0

    def compute_frequencies(self, head_dim: int) -> Float[np.ndarray, " half_H"]:
        """Return the angular frequency of each pair of channels, in radians per position."""
        frequencies = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        unscaled_weight: np.ndarray | float = 0.0
        if self.llama3_bands:
            low, high, context_length = self.llama3_bands
            num_rotations = context_length * frequencies / (2 * math.pi)
            unscaled_weight = np.clip((num_rotations - low) / (high - low), 0, 1)
        elif self.yarn_ramp:
            start, end = self.yarn_ramp
            unscaled_weight = np.clip((end - np.arange(len(frequencies))) / (end - start), 0, 1)
        scale = unscaled_weight + (1 - unscaled_weight) / self.factor
        return (frequencies * scale).astype(np.float32)


@dataclass(frozen=True)
class ModelConfig:
    """A decoder architecture.

    Field names follow Hugging Face's. `ropes` and `windows` have one entry per block.
    """

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    attention_scale: float
    ropes: tuple[RopeConfig, ...]
    windows: tuple[int | None, ...]
    tie_word_embeddings: bool
    max_position_embeddings: int
    activation: Literal["silu", "gelu"] = "silu"
    qkv_bias: bool = False
    qk_norm: bool = False
    sandwich_norms: bool = False
    norm_offset: float = 0.0
    scale_embeddings: bool = False
    # The tokenizer's size. Qwen and Gemma have more embedding rows, whose logits are masked.
    num_tokens: int | None = None
    temperature: float = 1.0  # divides the logits, for sampling and scoring alike

    @property
    def num_hidden_layers(self) -> int:
        return len(self.ropes)

    def find_block_difference(self, other: "ModelConfig", num_blocks: int) -> str | None:
        """Describe the first field that makes the first `num_blocks` blocks differ, if any."""
        for name in (field.name for field in fields(self) if field.name not in _NON_BLOCK_FIELDS):
            actual = getattr(self, name)
            expected = getattr(other, name)
            if name in _PER_BLOCK_FIELDS:
                blocks = zip_longest(actual[:num_blocks], expected[:num_blocks], fillvalue="absent")
                for index, (actual_entry, expected_entry) in enumerate(blocks):
                    if actual_entry != expected_entry:
                        return f"{name}[{index}] is {actual_entry}, expected {expected_entry}"
            elif actual != expected:
                return f"{name} is {actual}, expected {expected}"
        return None

    def has_same_blocks(self, other: "ModelConfig", num_blocks: int) -> bool:
        """Return whether both configs define the same first `num_blocks` blocks."""
        return self.find_block_difference(other, num_blocks) is None

    def check_layer(self, layer: int, name: str = "layer") -> None:
        """Raise an `InputError` that mentions `name` unless `layer` is a block index."""
        if not 0 <= layer < self.num_hidden_layers:
            raise InputError(
                f"{name} {layer} is out of range: the model's blocks are "
                f"0 to {self.num_hidden_layers - 1}"
            )

    def check_length(self, num_tokens: int, subject: str) -> None:
        """Raise an `InputError` that mentions `subject` if it exceeds the context length."""
        if num_tokens > self.max_position_embeddings:
            raise InputError(
                f"{subject} has {num_tokens} tokens, and the model takes at most "
                f"{self.max_position_embeddings}"
            )
