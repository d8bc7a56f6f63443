"""Selecting a GCG step's candidate substitutions from gradients."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from nla_jax.gcg.losses import LossAndGradient, ReconstructionLoss, TokenBatch
from nla_jax.gcg.packing import Substitutions
from nla_jax.gcg.token_filter import NO_TOKEN, TokenFilter
from nla_jax.models.logprobs import map_sequence_chunks
from nla_jax.models.params import Model
from nla_jax.models.transformer import compute_logits, project_onto_embeddings

DRAWS_PER_CANDIDATE = 4  # oversampling, since tokens that would merge with a neighbor are rejected


@struct.dataclass
class TopKCandidates:
    """The k replacement tokens with the lowest estimated loss at each position."""

    tokens: Int[Array, "B T k"]
    valid: Bool[Array, "B T k"]
    token_nlls: Float[Array, "B T k"]  # each token's own contribution to the AV's mean NLL


def select_top_k_candidates(
    texts: TokenBatch,
    token_filter: TokenFilter,
    top_k: int,
    ar: tuple[Model, LossAndGradient],
    av: tuple[Model, LossAndGradient, Float[Array, " B"]] | None = None,
) -> TopKCandidates:
    """Rank replacement tokens by a first-order estimate of the loss.

    Args:
        texts: The current explanations.
        token_filter: Identifies the tokens that may be inserted or replaced.
        top_k: The number of tokens to keep per position.
        ar: The AR's model, and its gradients for `texts`.
        av: The same for the AV, and each text's beta. A token counts as an input and as a label.

    Returns:
        The best tokens at each position.
    """
    ar_model, ar_output = ar

    def rank_chunk(tokens: Array, ar_gradients: Array, *av_inputs: Array) -> TopKCandidates:
        estimates = project_onto_embeddings(ar_model, ar_gradients)
        nlls = jnp.zeros_like(estimates)
        if av:
            av_model, _, betas = av
            av_gradients, hidden_states = av_inputs
            nlls = -jax.nn.log_softmax(compute_logits(av_model, hidden_states))
            nlls /= jnp.maximum(texts.lengths, 1)[:, None, None]
            av_estimates = project_onto_embeddings(av_model, av_gradients) + nlls
            estimates += betas[:, None, None] * av_estimates
        vocab_size = estimates.shape[-1]
        is_allowed = token_filter.round_trips & (jnp.arange(vocab_size) != tokens[..., None])
        scores = jnp.where(is_allowed, -estimates, -jnp.inf)
        top_scores, top_tokens = jax.lax.top_k(scores, min(top_k, vocab_size))
        top_nlls = jnp.take_along_axis(nlls, top_tokens, -1)
        return TopKCandidates(top_tokens, jnp.isfinite(top_scores), top_nlls)

    av_inputs = (av[1].gradients, av[1].hidden) if av else ()
    candidates = map_sequence_chunks(
        ar_model, rank_chunk, texts.tokens, ar_output.gradients, *av_inputs
    )
    # Replacing a token that is part of a character would corrupt that character.
    is_editable = texts.mask & token_filter.round_trips[texts.tokens]
    return candidates.replace(valid=candidates.valid & is_editable[..., None])


def sample_substitutions(
    texts: TokenBatch,
    candidates: TopKCandidates,
    keys: Key[Array, " B"],
    num_candidates: int,
    token_filter: TokenFilter,
    reconstruction_loss: ReconstructionLoss,
) -> tuple[Substitutions, Float[Array, "B C"]]:
    """Sample distinct substitutions uniformly from the top-k candidates.

    Args:
        texts: The current explanations.
        candidates: The result of `select_top_k_candidates`.
        keys: One random key per text.
        num_candidates: The number of substitutions per text, C.
        token_filter: Rejects a token that would merge with a neighbor.
        reconstruction_loss: Provides the AR template tokens that neighbor the text.

    Returns:
        The substitutions, with the valid ones first, and their `token_nlls`.
    """
    _, sequence_length, top_k = candidates.tokens.shape
    num_draws = DRAWS_PER_CANDIDATE * num_candidates
    # Column c of a text has its neighbors at c and c + 2 of `padded`.
    padded, lengths = reconstruction_loss.append_template(texts)
    padded = jnp.where(jnp.arange(padded.shape[1]) < lengths[:, None], padded, NO_TOKEN)
    padded = jnp.pad(padded, [(0, 0), (1, 1)], constant_values=NO_TOKEN)
    if len(reconstruction_loss.template_prefix):
        padded = padded.at[:, 0].set(reconstruction_loss.template_prefix[-1])

    def sample_row(row: TopKCandidates, key: Array, context: Array) -> tuple[Substitutions, Array]:
        # One key per position makes the result independent of padding.
        def sample_priorities(column: Array) -> Array:
            return jax.random.uniform(jax.random.fold_in(key, column), (top_k,))

        priorities = jax.vmap(sample_priorities)(jnp.arange(sequence_length))
        priorities = jnp.where(row.valid, priorities, -1).ravel()
        priorities = jnp.pad(priorities, (0, num_draws), constant_values=-1)
        top_priorities, flat_indices = jax.lax.top_k(priorities, num_draws)
        valid = top_priorities >= 0
        columns, ranks = jnp.divmod(jnp.where(valid, flat_indices, 0), top_k)
        tokens = row.tokens[columns, ranks]
        valid &= token_filter.is_stable_boundary(context[columns], tokens)
        valid &= token_filter.is_stable_boundary(tokens, context[columns + 2])
        selected = jnp.argsort(~valid, stable=True)[:num_candidates]
        substitutions = Substitutions(columns[selected], tokens[selected], valid[selected])
        return substitutions, row.token_nlls[columns, ranks][selected]

    return jax.vmap(sample_row)(candidates, keys, padded)
