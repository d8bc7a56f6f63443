"""GRPO's rewards, advantages and KL estimators."""

import math
from typing import Annotated, Literal

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from nla_jax.base_config import BaseConfig
from nla_jax.inference.generation import Completions

K3_CLAMP = 12.0  # without it gradients spike; at 5, entropy collapses
DEFAULT_KL_BETA = {"k2": 0.01, "k3": 0.01, "exact": 0.2}
MIN_MSE = 1e-3
FAILURE_MSE = 2.0  # that of an unrelated vector


class ObjectiveConfig(BaseConfig):
    group_size: Annotated[int, Field(ge=2)] = 8
    reward: Literal["mse", "log_mse"] = "mse"
    kl: Literal["k2", "k3", "exact"] = "k3"
    kl_beta: NonNegativeFloat | None = None
    length_penalty: NonNegativeFloat = 0.01
    length_threshold: NonNegativeInt | None = None
    failure_reward: float | None = None
    require_tags: bool = True  # if not, an unclosed or capped completion is scored as it is
    ar_learns_from_capped: bool = True

    @property
    def beta(self) -> float:
        return DEFAULT_KL_BETA[self.kl] if self.kl_beta is None else self.kl_beta

    def get_length_threshold(self, max_new_tokens: int) -> int:
        """By default the penalty covers the last 64 tokens, or the last quarter if less."""
        default = max_new_tokens - min(64, max_new_tokens // 4)
        return default if self.length_threshold is None else self.length_threshold

    def get_ar_loss_mask(
        self, completions: Completions, closed: Bool[Array, " B"]
    ) -> Bool[Array, " B"]:
        """Return which rollouts the AR trains on."""
        is_usable = closed & (completions.stopped | self.ar_learns_from_capped)
        return (is_usable | (not self.require_tags)) & (completions.lengths > 0)

    def compute_rewards(
        self,
        max_new_tokens: int,
        errors: Float[Array, " B"],
        completions: Completions,
        closed: Bool[Array, " B"],
    ) -> Float[Array, " B"]:
        """A truncated rollout fails even with closed tags, since scoring it lets lengths grow."""
        if self.reward == "mse":
            score, failure = -errors, -FAILURE_MSE
        else:
            score, failure = (
                -jnp.log(jnp.clip(errors, MIN_MSE, FAILURE_MSE)),
                -math.log(FAILURE_MSE),
            )
        failure = failure if self.failure_reward is None else self.failure_reward
        is_finished = (closed & completions.stopped) | (not self.require_tags)
        excess = jnp.maximum(0, completions.lengths - self.get_length_threshold(max_new_tokens))
        return (
            jnp.where(is_finished & jnp.isfinite(errors), score, failure)
            - self.length_penalty * excess
        )


def compute_advantages(rewards: Float[Array, " B"], group_size: int) -> Float[Array, " B"]:
    groups = rewards.reshape(-1, group_size)
    groups -= groups[:, :1]  # so that equal rewards give exactly 0, not rounding over 1e-6
    std = groups.std(axis=1, ddof=1, keepdims=True)
    return ((groups - groups.mean(axis=1, keepdims=True)) / (std + 1e-6)).ravel()


def estimate_kl_k2(
    logprobs: Float[Array, "B T"], reference: Float[Array, "B T"]
) -> Float[Array, "B T"]:
    return jnp.square(logprobs - reference) / 2


def estimate_kl_k3(
    logprobs: Float[Array, "B T"], reference: Float[Array, "B T"]
) -> Float[Array, "B T"]:
    gap = jnp.minimum(reference - logprobs, K3_CLAMP)
    return jnp.expm1(gap) - gap


KL_ESTIMATORS = {"k2": estimate_kl_k2, "k3": estimate_kl_k3}
