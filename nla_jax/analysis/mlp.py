"""A two-layer GELU network between two activation spaces, with early stopping."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from nla_jax.analysis.linalg import compute_dot_products
from nla_jax.analysis.paired_data import Centered, FitResult, RegressionData, select_best_fit
from nla_jax.runtime.platform import JitFunction

# The hidden size as a multiple of the wider space's size, and the learning rate.
HYPERPARAMETER_GRID = (
    *((width_ratio, 1e-3) for width_ratio in (0.25, 0.5, 1.0, 1.5)),
    *((width_ratio, 3e-4) for width_ratio in (0.25, 0.5, 1.0)),
)
BATCH_SIZE = 128
WEIGHT_DECAY = 0.01
MAX_EPOCHS = 100
MAX_EPOCHS_WITHOUT_IMPROVEMENT = 3
MIN_FVE_IMPROVEMENT = 1e-4
MIN_STEPS_PER_EPOCH = 8
NUM_SCALE_ROWS = 4096  # used to estimate the standard deviations

Params = dict[str, Any]
# The learning rate is applied in `_train_step`, so that the grid compiles once per hidden size.
_OPTIMIZER = optax.chain(optax.scale_by_adam(), optax.add_decayed_weights(WEIGHT_DECAY))


def fit_mlp(
    data: RegressionData, seed: int, grid: Sequence[tuple[float, float]] = HYPERPARAMETER_GRID
) -> FitResult:
    """Train one network per grid point.

    Args:
        data: The training and validation rows.
        seed: Seeds the initialization and the batch order.
        grid: Pairs of a hidden size ratio and a learning rate.

    Returns:
        The network with the highest validation FVE, at its best epoch.
    """
    max_width = max(data.inputs.shape[1], data.targets.shape[1])
    return select_best_fit(
        [
            _train_network(data, max(1, round(width_ratio * max_width)), learning_rate, seed)
            for width_ratio, learning_rate in grid
        ]
    )


def _train_network(
    data: RegressionData, hidden_size: int, learning_rate: float, seed: int
) -> FitResult:
    rng = np.random.default_rng(seed)
    num_rows, input_size = data.inputs.shape
    output_size = data.targets.shape[1]
    # Standardize, so that one grid suits spaces of any size and variance.
    input_scale = max(float(np.std(data.inputs[:NUM_SCALE_ROWS])), 1e-12)
    target_scale = max(float(np.std(data.targets[:NUM_SCALE_ROWS])), 1e-12)
    params = {
        "up": rng.standard_normal((hidden_size, input_size), np.float32) / input_size**0.5,
        "up_bias": np.zeros(hidden_size, np.float32),
        "down": np.zeros((output_size, hidden_size), np.float32),
        "down_bias": np.zeros(output_size, np.float32),
    }

    def predict(params: Params, inputs: Centered) -> Centered:
        return np.asarray(_forward_step(params, inputs / input_scale)) * target_scale

    optimizer_state = _OPTIMIZER.init(params)
    steps_per_epoch = max(MIN_STEPS_PER_EPOCH, num_rows // BATCH_SIZE)
    best_params = params
    best_fve = -np.inf
    best_epoch = 0
    for epoch in range(1, MAX_EPOCHS + 1):
        for indices in np.resize(rng.permutation(num_rows), (steps_per_epoch, BATCH_SIZE)):
            inputs = data.inputs[indices] / input_scale
            targets = data.targets[indices] / target_scale
            params, optimizer_state = _train_step(
                params, optimizer_state, inputs, targets, learning_rate
            )
        fve = data.compute_validation_fve(predict(params, data.validation_inputs))
        if fve > best_fve + MIN_FVE_IMPROVEMENT:
            best_params = jax.tree.map(np.array, params)  # a copy, since the next step donates them
            best_fve = fve
            best_epoch = epoch
        if epoch - best_epoch == MAX_EPOCHS_WITHOUT_IMPROVEMENT:
            break
    settings = {"hidden_size": hidden_size, "learning_rate": learning_rate, "epochs": best_epoch}
    return data.make_result(settings, best_fve, partial(predict, best_params))


def _forward(params: Params, inputs: Float[Array, "B P"]) -> Float[Array, "B Q"]:
    hidden = jax.nn.gelu(compute_dot_products(inputs, params["up"]) + params["up_bias"])
    return compute_dot_products(hidden, params["down"]) + params["down_bias"]


_forward_step = JitFunction(_forward)


@partial(JitFunction, donate_argnums=(0, 1))
def _train_step(
    params: Params,
    optimizer_state: Any,
    inputs: Float[Array, "B P"],
    targets: Float[Array, "B Q"],
    learning_rate: float,
) -> tuple[Params, Any]:
    gradients = jax.grad(lambda params: jnp.square(_forward(params, inputs) - targets).mean())(
        params
    )
    updates, optimizer_state = _OPTIMIZER.update(gradients, optimizer_state, params)
    params = jax.tree.map(lambda param, update: param - learning_rate * update, params, updates)
    return params, optimizer_state
