"""The supervised step, and the loss of each kind of batch. Padding rows have length 0."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from nla_jax.autoencoder.metrics import compute_squared_error
from nla_jax.autoencoder.reconstructor import ARPrompts, Reconstructor
from nla_jax.autoencoder.verbalizer import Verbalizer
from nla_jax.models.logprobs import compute_logprobs_with_repeat_margin
from nla_jax.models.params import Params
from nla_jax.models.sequence_packing import PackedRows, PackedSequences, PackingShape
from nla_jax.training.gradient_accumulation import Prefixes, accumulate_gradients, shard_gradients
from nla_jax.training.optimizer import TrainState, compute_gradient_norm

Metrics = dict[str, Array]


@struct.dataclass
class AVBatch:
    vectors: Float[Array, "B D"]
    responses: Int[Array, "B T"]
    lengths: Int[Array, " B"]
    packing: PackingShape = struct.field(pytree_node=False)
    mean_over_rows: bool = struct.field(pytree_node=False, default=False)  # or over tokens
    repeat_margin: float = struct.field(pytree_node=False, default=0.0)

    def compute_gradients(self, av: Verbalizer, params: Params) -> tuple[Metrics, Params]:
        token_weights = jnp.full(len(self.lengths), 1 / self.lengths.sum())
        if self.mean_over_rows:
            token_weights = 1 / (jnp.maximum(self.lengths, 1) * jnp.sum(self.lengths > 0))

        def compute_loss(
            params: Params, prefixes: Prefixes, rows: PackedRows
        ) -> tuple[Array, None]:
            model = av.with_trainable_params(params)
            hidden = model.compute_packed_states(prefixes, rows, self.vectors, self.responses)
            targets = rows.gather_tokens(self.responses, av.response_shift)
            offsets = rows.offsets - av.response_shift
            logprobs = compute_logprobs_with_repeat_margin(
                model.model, hidden, targets, offsets, self.repeat_margin
            )
            weights = rows.broadcast_slots(rows.gather_sequences(token_weights))
            return -masked_sum(weights * logprobs, offsets >= 0), None

        loss, _, gradients = accumulate_gradients(
            compute_loss,
            lambda params: av.with_trainable_params(params).encode_prefix(),
            params,
            av.pack_responses(self.responses, self.lengths, self.packing),
        )
        return {"loss": loss}, gradients


@struct.dataclass
class ExcerptBatch:
    """Some tokens of each response, each with its offset and the token that follows it."""

    vectors: Float[Array, "B D"]
    tokens: Int[Array, "B T"]
    offsets: Int[Array, "B T"]
    targets: Int[Array, "B T"]
    lengths: Int[Array, " B"]
    repeat_margin: float = struct.field(pytree_node=False, default=0.0)

    def compute_gradients(self, av: Verbalizer, params: Params) -> tuple[Metrics, Params]:
        columns = jnp.indices(self.tokens.shape)[1]

        def compute_loss(params: Params) -> Array:
            model = av.with_trainable_params(params)
            hidden = model.compute_excerpt_states(
                self.vectors, self.tokens, self.offsets, self.lengths
            )
            logprobs = compute_logprobs_with_repeat_margin(
                model.model, hidden, self.targets, columns, self.repeat_margin
            )
            total = masked_sum(logprobs, columns < self.lengths[:, None])
            return -total / jnp.maximum(self.lengths.sum(), 1)

        loss, gradients = jax.value_and_grad(compute_loss)(params)
        return {"drill_loss": loss}, shard_gradients(gradients, av.model.runtime.mesh)


@struct.dataclass
class ARBatch:
    vectors: Float[Array, "B D"]
    prompts: ARPrompts
    packing: PackingShape = struct.field(pytree_node=False)

    def compute_gradients(self, ar: Reconstructor, params: Params) -> tuple[Metrics, Params]:
        prompts = self.prompts.inline_short_prefix(ar.model)
        loss, _, gradients = compute_ar_gradients(
            ar, params, prompts, self.vectors, prompts.lengths > 0, self.packing
        )
        return {"loss": loss}, gradients


def compute_ar_gradients(
    ar: Reconstructor,
    params: Params,
    prompts: ARPrompts,
    vectors: Float[Array, "B D"],
    loss_mask: Bool[Array, " B"],
    packing: PackingShape,
) -> tuple[Float[Array, ""], Float[Array, " B"], Params]:
    """Return the mean squared error of the rows in `loss_mask`, all errors, and the gradients."""

    def compute_loss(params: Params, prefixes: Prefixes, rows: PackedRows) -> tuple[Array, Array]:
        predictions = ar.with_trainable_params(params).predict_packed(prefixes, rows, prompts)
        errors = compute_squared_error(predictions, rows.gather_sequences(vectors))
        total = masked_sum(errors, rows.is_filled & rows.gather_sequences(loss_mask))
        return total / jnp.maximum(loss_mask.sum(), 1), rows.scatter_sequences(errors, len(vectors))

    max_length, mesh = prompts.tokens.shape[1], ar.model.runtime.mesh
    return accumulate_gradients(
        compute_loss,
        lambda params: ar.with_trainable_params(params).encode_prefix(prompts.prefix),
        params,
        PackedSequences.from_lengths(prompts.lengths, max_length, packing, mesh),
    )


def sft_step(
    state: TrainState,
    component: Any,
    batch: AVBatch | ExcerptBatch | ARBatch,
    learning_rate: Float[Array, ""],
) -> tuple[TrainState, Metrics]:
    """Update `state`. `component` is the AV or the AR, whichever `batch` is for."""
    metrics, gradients = batch.compute_gradients(component, state.params)
    gradient_norm = compute_gradient_norm(gradients)
    is_finite = jnp.isfinite(gradient_norm)
    metrics |= {"grad_norm": gradient_norm, "learning_rate": learning_rate, "skipped": ~is_finite}
    return state.apply_gradients(gradients, learning_rate, is_finite), metrics


def masked_sum(values: Float[Array, " *B"], mask: Bool[Array, " *B"]) -> Float[Array, ""]:
    return jnp.where(mask, values, 0).sum()
