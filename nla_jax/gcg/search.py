"""The whole search as one program: gradients, candidates, exact scoring and acceptance."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float, Int, Key

from nla_jax.autoencoder.verbalizer import Verbalizer
from nla_jax.gcg.candidates import TopKCandidates, sample_substitutions, select_top_k_candidates
from nla_jax.gcg.config import SearchConfig, get_rows_per_pass
from nla_jax.gcg.losses import LossAndGradient, NLLLoss, ReconstructionLoss, TokenBatch
from nla_jax.gcg.packing import Substitutions, pack_suffixes
from nla_jax.gcg.token_filter import NO_TOKEN, TokenFilter
from nla_jax.inference.sampling import make_row_keys
from nla_jax.runtime.platform import JitFunction


@struct.dataclass
class Searcher:
    reconstruction_loss: ReconstructionLoss
    nll_loss: NLLLoss | None  # None without an AV, and then every beta is 0
    token_filter: TokenFilter
    config: SearchConfig = struct.field(pytree_node=False)

    def get_rows_per_pass(self, row_length: int) -> int:
        mesh = self.reconstruction_loss.ar.model.runtime.mesh
        return get_rows_per_pass(mesh, self.config.candidates, row_length)


@struct.dataclass
class StepResult:
    """A step's substitution. Where it kept the text, `tokens` is `NO_TOKEN`."""

    columns: Int[Array, "B *steps"]
    tokens: Int[Array, "B *steps"]
    losses: Float[Array, "B *steps"]  # of the text after the step
    av_passes: Int[Array, "B *steps"]  # how many candidates the AV scored


@JitFunction
def run_search(
    searcher: Searcher, texts: TokenBatch, betas: Float[Array, " B"], seeds: Int[Array, "B 2"]
) -> StepResult:
    searcher, keys = encode_prefixes(searcher, betas), make_row_keys(seeds)

    def apply_step(tokens: Array, index: Array) -> tuple[Array, StepResult]:
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, index)
        result = run_search_step(searcher, replace(texts, tokens=tokens), betas, step_keys)
        is_column = jnp.arange(tokens.shape[1]) == result.columns[:, None]
        new_tokens = result.tokens[:, None]
        return jnp.where(is_column & (new_tokens != NO_TOKEN), new_tokens, tokens), result

    _, results = jax.lax.scan(apply_step, texts.tokens, jnp.arange(searcher.config.steps))
    return jax.tree.map(jnp.transpose, results)


def encode_prefixes(searcher: Searcher, betas: Float[Array, " B"]) -> Searcher:
    """Compute the prompts' shared prefixes, once for all steps."""
    nll_loss = searcher.nll_loss
    if nll_loss:
        prefixes = _run_if_any_beta(betas, Verbalizer.encode_prefix, nll_loss.av)
        nll_loss = replace(nll_loss, prefixes=prefixes)
    reconstruction_loss = searcher.reconstruction_loss.with_encoded_prefix()
    return replace(searcher, reconstruction_loss=reconstruction_loss, nll_loss=nll_loss)


def run_search_step(
    searcher: Searcher, texts: TokenBatch, betas: Float[Array, " B"], keys: Key[Array, " B"]
) -> StepResult:
    reconstruction_loss, nll_loss = searcher.reconstruction_loss, searcher.nll_loss
    config, token_filter = searcher.config, searcher.token_filter
    ar_pass = reconstruction_loss.differentiate(texts)
    ar_inputs = (reconstruction_loss.ar.model, ar_pass)
    select = partial(select_top_k_candidates, texts, token_filter, config.top_k, ar_inputs)
    current_losses = ar_pass.losses.sum(1)
    candidates: TopKCandidates
    if nll_loss:
        av_pass = _run_if_any_beta(betas, nll_loss.differentiate, texts)
        av_inputs = (nll_loss.av.model, av_pass, betas)
        candidates = jax.lax.cond(betas.any(), partial(select, av_inputs), select)
        current_losses += betas * av_pass.losses.sum(1)
    else:
        candidates = select()

    substitutions, token_nlls = sample_substitutions(
        texts, candidates, keys, config.candidates, token_filter, reconstruction_loss
    )
    losses = compute_reconstruction_losses(searcher, texts, ar_pass, substitutions)
    if nll_loss:
        losses = add_nll_losses(
            searcher, texts, av_pass, substitutions, token_nlls, betas, losses, current_losses
        )
    best_indices, best_losses = losses.argmin(1, keepdims=True), losses.min(1)
    columns, tokens = (
        jnp.take_along_axis(x, best_indices, 1)[:, 0]
        for x in (substitutions.columns, substitutions.tokens)
    )
    is_improved = best_losses < current_losses
    return StepResult(
        columns,
        jnp.where(is_improved, tokens, NO_TOKEN),
        jnp.where(is_improved, best_losses, current_losses),
        jnp.isfinite(losses).sum(1) * (betas > 0),
    )


@jax.named_scope("ar_candidates")
def compute_reconstruction_losses(
    searcher: Searcher, texts: TokenBatch, ar_pass: LossAndGradient, substitutions: Substitutions
) -> Float[Array, "B C"]:
    """Compute the AR's term for every candidate. It is infinite for an invalid one."""
    loss = searcher.reconstruction_loss
    tokens, lengths = loss.append_template(texts)
    shape = (searcher.get_rows_per_pass(tokens.shape[1]), tokens.shape[1])

    def score_batch(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        losses, pending = carry
        priorities = -substitutions.columns
        suffixes, pending = pack_suffixes(substitutions, lengths, pending, priorities, *shape)
        return suffixes.scatter_add(losses, loss.score_suffixes(texts, ar_pass, suffixes)), pending

    initial = (jnp.zeros(substitutions.valid.shape), substitutions.valid)
    losses, _ = jax.lax.while_loop(lambda carry: carry[1].any(), score_batch, initial)
    return jnp.where(substitutions.valid & jnp.isfinite(losses), losses, jnp.inf)


@jax.named_scope("av_candidates")
def add_nll_losses(
    searcher: Searcher,
    texts: TokenBatch,
    av_pass: LossAndGradient,
    substitutions: Substitutions,
    token_nlls: Float[Array, "B C"],
    betas: Float[Array, " B"],
    reconstruction_losses: Float[Array, "B C"],
    upper_bounds: Float[Array, " B"],
) -> Float[Array, "B C"]:
    """Return each candidate's total loss, or infinity if it cannot be the best.

    The tokens up to and including a substitution are already scored, and the rest can only add to
    the loss. So a candidate whose lower bound exceeds the best loss, or `upper_bounds`, is pruned.
    """
    loss, betas = searcher.nll_loss, betas[:, None]
    assert loss is not None
    shape = (searcher.get_rows_per_pass(texts.tokens.shape[1]), texts.tokens.shape[1])
    prefix_nlls = jnp.cumsum(av_pass.losses, axis=1) - av_pass.losses
    known_nlls = jnp.take_along_axis(prefix_nlls, substitutions.columns, axis=1) + token_nlls
    ends = texts.lengths - 1  # the last token predicts nothing that is scored

    def find_pending(losses: Array, is_unscored: Array) -> Bool[Array, "B C"]:
        best_losses = jnp.where(is_unscored, jnp.inf, losses).min(1)
        return is_unscored & (losses < jnp.minimum(best_losses, upper_bounds)[:, None])

    def score_batch(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        losses, is_unscored = carry
        pending = find_pending(losses, is_unscored)
        suffixes, remaining = pack_suffixes(substitutions, ends, pending, -losses, *shape)
        nlls = loss.score_suffixes(texts, av_pass, suffixes)
        losses += betas * suffixes.scatter_add(jnp.zeros_like(losses), nlls)
        return losses, is_unscored & (remaining | ~pending)

    losses, is_unscored = jax.lax.while_loop(
        lambda carry: find_pending(*carry).any(),
        score_batch,
        (
            reconstruction_losses + betas * known_nlls,
            (betas > 0) & (substitutions.columns < ends[:, None]),
        ),
    )
    return jnp.where(is_unscored | ~jnp.isfinite(losses), jnp.inf, losses)


def _run_if_any_beta(betas: Float[Array, " B"], compute: Callable[[Any], Any], inputs: Any) -> Any:
    """Run the AV's computation, or return zeros if every beta is 0."""
    shapes = jax.eval_shape(compute, inputs)
    make_zeros = partial(jax.tree.map, lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    return jax.lax.cond(betas.any(), lambda: compute(inputs), make_zeros)
