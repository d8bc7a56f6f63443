"""The learning-rate schedule, and trainable parameters with their optimizer state."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.tree_util import GetAttrKey
from jaxtyping import Array, Bool, Float
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from nla_jax.base_config import BaseConfig
from nla_jax.models.params import Params
from nla_jax.runtime.sharding import replicate


class ScheduleConfig(BaseConfig):
    """Linear warm-up from 0, then cosine decay from the peak to `final_fraction` of it."""

    learning_rate: PositiveFloat
    warmup_steps: NonNegativeInt = 0
    final_fraction: NonNegativeFloat = 1.0

    def compute_learning_rates(self, num_steps: int) -> Float[np.ndarray, " steps"]:
        peak, num_decay_steps = self.learning_rate, max(1, num_steps - self.warmup_steps)
        warmup = optax.linear_schedule(0.0, peak, max(1, self.warmup_steps))
        decay = optax.cosine_decay_schedule(peak, num_decay_steps, self.final_fraction)
        schedule = optax.join_schedules([warmup, decay], [self.warmup_steps])
        return np.asarray(jax.jit(schedule)(np.arange(num_steps)), np.float32)


# As in kitft and EasyNLA. The learning rate is an argument of each step, so it never recompiles.
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.scale_by_adam(b1=0.9, b2=0.95, eps=1e-8)
)


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class TrainState:
    params: Params
    optimizer_state: optax.OptState

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], None]:
        """Return the fields under the keys that name them in Orbax checkpoints."""
        return [
            (GetAttrKey("weights"), self.params),
            (GetAttrKey("moments"), self.optimizer_state),
        ], None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Params, optax.OptState]) -> "TrainState":
        return cls(*children)

    @classmethod
    def create(cls, params: Params, mesh: Mesh) -> "TrainState":
        """Steps donate their state, so `params` are deleted by the first."""
        optimizer_state = jax.tree.map(
            lambda x: x if x.ndim else replicate(np.asarray(x), mesh), OPTIMIZER.init(params)
        )
        return cls(params, optimizer_state)

    def apply_gradients(
        self, gradients: Params, learning_rate: Float[Array, ""], is_enabled: Bool[Array, ""]
    ) -> "TrainState":
        """Take one step if `is_enabled`; otherwise return exactly the same state."""
        updates, optimizer_state = OPTIMIZER.update(gradients, self.optimizer_state)
        params = jax.tree.map(lambda x, update: x - learning_rate * update, self.params, updates)
        updated = TrainState(params, optimizer_state)
        return jax.tree.map(lambda new, old: jnp.where(is_enabled, new, old), updated, self)


def compute_gradient_norm(gradients: Params) -> Float[Array, ""]:
    return optax.tree.norm(gradients)
