"""The objective's two terms: with gradients for the current texts, and for packed suffixes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from nla_jax.autoencoder.metrics import compute_squared_error
from nla_jax.autoencoder.reconstructor import Reconstructor
from nla_jax.autoencoder.verbalizer import Verbalizer
from nla_jax.gcg.packing import PackedSuffixes
from nla_jax.models.attention import KeyValues
from nla_jax.models.hooks import EMBEDDING_LAYER, PAD_POSITION, ActivationEdit
from nla_jax.models.logprobs import compute_token_logprobs
from nla_jax.models.params import Model
from nla_jax.models.transformer import forward, make_position_ids


@struct.dataclass
class TokenBatch:
    tokens: Int[Array, "B T"]
    lengths: Int[Array, " B"]  # 0 in a row that only pads the batch
    vectors: Float[Array, "B D"]

    @property
    def mask(self) -> Bool[Array, "B T"]:
        return jnp.arange(self.tokens.shape[1]) < self.lengths[:, None]


@struct.dataclass
class LossAndGradient:
    """The AV's or the AR's pass over the current texts."""

    losses: Float[Array, "B parts"]  # they sum to the term
    gradients: Float[Array, "B T D"]  # of the term, at each token's embedding
    hidden: Float[Array, "B parts D"]
    key_values: KeyValues


@struct.dataclass
class ReconstructionLoss:
    """The AR's MSE divided by the variance."""

    ar: Reconstructor
    template_prefix: Int[Array, " S"]
    template_suffix: Int[Array, " E"]
    variance: Float[Array, ""]
    prefixes: tuple[KeyValues, ...] = ()

    def with_encoded_prefix(self) -> Self:
        return replace(self, prefixes=self.ar.encode_prefix(self.template_prefix))

    def append_template(self, texts: TokenBatch) -> tuple[Int[Array, "B W"], Int[Array, " B"]]:
        """Return the texts followed by the template's suffix, and their lengths."""
        suffix = self.template_suffix
        padded = jnp.pad(texts.tokens, [(0, 0), (0, len(suffix))])
        append = jax.vmap(lambda row, start: jax.lax.dynamic_update_slice(row, suffix, (start,)))
        return append(padded, texts.lengths), texts.lengths + len(suffix)

    def differentiate(self, texts: TokenBatch) -> LossAndGradient:
        tokens, lengths = self.append_template(texts)
        start = len(self.template_prefix)

        def compute(perturbation: ActivationEdit) -> tuple[Array, Array, KeyValues]:
            output = forward(
                self.ar.model,
                tokens,
                make_position_ids(lengths, tokens.shape[1], start),
                prefixes=self.prefixes,
                edits=[perturbation],
                last_layer=self.ar.layer,
                output_indices=jnp.maximum(lengths - 1, 0)[:, None],
            )
            losses = self._compute_losses(output.hidden, texts.vectors)
            return losses, output.hidden, output.key_values

        return _differentiate_embeddings(compute, texts, start)

    def score_suffixes(
        self, texts: TokenBatch, current: LossAndGradient, suffixes: PackedSuffixes
    ) -> Float[Array, "BR P"]:
        hidden = _run_suffixes(
            self.ar.model,
            self.append_template(texts)[0],
            suffixes,
            len(self.template_prefix),
            (*self.prefixes, current.key_values),
            last_layer=self.ar.layer,
            output_indices=suffixes.last_indices,
        )
        vectors = jnp.repeat(texts.vectors, len(hidden) // len(texts.vectors), axis=0)
        return self._compute_losses(hidden, vectors)

    def _compute_losses(self, hidden: Float[Array, "B P D"], vectors: Float[Array, "B D"]) -> Array:
        return compute_squared_error(self.ar.apply_head(hidden), vectors[:, None]) / self.variance


@struct.dataclass
class NLLLoss:
    """The AV's mean negative log-likelihood. Its prompt already ends with the opening tag."""

    av: Verbalizer
    prefixes: tuple[KeyValues, ...] = ()

    def differentiate(self, texts: TokenBatch) -> LossAndGradient:
        av = self.av
        tokens = av.prepend_suffix(texts.tokens)
        lengths = len(av.suffix_ids) + texts.lengths
        positions = make_position_ids(lengths, tokens.shape[1], av.metadata.marker_position)

        def compute(perturbation: ActivationEdit) -> tuple[Array, Array, KeyValues]:
            edits = [av.make_injection(texts.vectors[:, None]), perturbation]
            output = forward(av.model, tokens, positions, prefixes=self.prefixes, edits=edits)
            hidden = output.hidden[:, av.response_shift : -1]
            logprobs = compute_token_logprobs(av.model, hidden, texts.tokens)
            losses = -jnp.where(texts.mask, logprobs, 0) / jnp.maximum(texts.lengths, 1)[:, None]
            return losses, hidden, output.key_values

        return _differentiate_embeddings(compute, texts, len(av.metadata.prompt_ids))

    def score_suffixes(
        self, texts: TokenBatch, current: LossAndGradient, suffixes: PackedSuffixes
    ) -> Float[Array, "BR P"]:
        """Return the part of the term that comes from the tokens after the substitution."""
        model, start = self.av.model, len(self.av.metadata.prompt_ids)
        prefixes = (*self.prefixes, current.key_values)
        hidden = _run_suffixes(model, texts.tokens, suffixes, start, prefixes)
        targets = suffixes.gather_tokens(texts.tokens, 1)
        sums = suffixes.sum_by_slot(compute_token_logprobs(model, hidden, targets))
        lengths = jnp.repeat(jnp.maximum(texts.lengths, 1), len(sums) // len(texts.lengths))
        return -sums / lengths[:, None]


def _differentiate_embeddings(
    compute: Callable[[ActivationEdit], tuple[Array, Array, KeyValues]],
    texts: TokenBatch,
    start: int,
) -> LossAndGradient:
    positions = make_position_ids(texts.lengths, texts.tokens.shape[1], start)

    def compute_total(perturbations: Array) -> tuple[Array, tuple[Array, Array, KeyValues]]:
        outputs = compute(ActivationEdit(EMBEDDING_LAYER, positions, perturbations, add=True))
        return outputs[0].sum(), outputs

    zeros = jnp.zeros((*positions.shape, texts.vectors.shape[1]))
    gradients, (losses, hidden, key_values) = jax.grad(compute_total, has_aux=True)(zeros)
    return LossAndGradient(losses, gradients, hidden, key_values)


def _run_suffixes(
    model: Model,
    tokens: Int[Array, "B T"],
    suffixes: PackedSuffixes,
    start: int,
    prefixes: tuple[KeyValues, ...],
    **options: Any,
) -> Float[Array, "BR P D"]:
    return forward(
        model,
        suffixes.gather_tokens(tokens),
        jnp.where(suffixes.mask, start + suffixes.columns, PAD_POSITION),
        prefixes=prefixes,
        branch_positions=start + suffixes.branch_positions,
        **options,
    ).hidden
