"""GRPO as a `TrainTask`: the inputs of each step, and the metrics from the rollouts' text."""

from dataclasses import replace
from typing import Any

import numpy as np
from jaxtyping import Float

from nla_jax.autoencoder.explanation import Explanation
from nla_jax.autoencoder.metrics import compute_variance, convert_mse_to_fve, mse
from nla_jax.autoencoder.reconstructor import ARPrompts, Reconstructor, reconstruct_vectors
from nla_jax.autoencoder.verbalizer import Verbalizer, parse_completions
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.inference.batching import pad_rows, round_to_bucket
from nla_jax.inference.generation import Completions
from nla_jax.inference.sampling import make_row_seeds
from nla_jax.models.lora import copy_as_frozen
from nla_jax.runtime import distributed
from nla_jax.runtime.platform import JitFunction
from nla_jax.runtime.sharding import get_local_rows, replicate, shard_batch
from nla_jax.training.config import GRPOConfig
from nla_jax.training.data_loader import BatchSampler, sample_records
from nla_jax.training.grpo.ar_prompts import ARPromptBuilder
from nla_jax.training.grpo.step import (
    GRPOBatch,
    GRPOFrozenInputs,
    GRPOState,
    Rollouts,
    grpo_step,
    sample_rollouts,
    update_step,
)
from nla_jax.training.grpo.validation import SELECTION_METRIC, RLValidator
from nla_jax.training.optimizer import TrainState
from nla_jax.training.sft import Metrics
from nla_jax.training.trainer import MetricValues, TrainTask, Validation, fetch_scalar_metrics

_sample_step = JitFunction(sample_rollouts)


def make_grpo_task(
    av: Verbalizer,
    ar: Reconstructor,
    tokenizer: Tokenizer,
    sampler: BatchSampler,
    config: GRPOConfig,
    seed: int,
    validator: RLValidator | None = None,
) -> TrainTask:
    """Create the task that continues from the SFT models.

    Args:
        av: The task takes ownership of its trainable parameters. A copy becomes the reference.
        ar: Likewise; its copy is the frozen AR of validation.
        tokenizer: Shared by both models.
        sampler: Gives each step's vectors.
        config: The `rl` section.
        seed: Of the rollouts.
        validator: Runs every `config.eval_every` steps.
    """
    mesh, group_size = sampler.mesh, config.group_size
    state = GRPOState(*(TrainState.create(x.model.trainable_params, mesh) for x in (av, ar)))
    av = replace(av, model=copy_as_frozen(av.model))
    ar = replace(ar, model=copy_as_frozen(ar.model))
    prompt_builder = replicate(ARPromptBuilder.from_tokenizer(tokenizer, ar.metadata), mesh)
    tempered = replace(av.model, config=replace(av.model.config, temperature=config.temperature))
    reference = replace(av, model=tempered)
    frozen = GRPOFrozenInputs.create(reference, ar, prompt_builder, config, sampler.microbatches)
    learning_rates = np.array([config.av_learning_rate, config.ar_learning_rate], np.float32)
    learning_rates = replicate(learning_rates, mesh)
    variance = compute_variance(sample_records(sampler.rows)[0])
    num_rollouts = sampler.batch_size * group_size
    num_padded = sampler.microbatches.padded_batch_size * group_size
    indices = (sampler.batch_indices[:, None] * group_size + np.arange(group_size)).ravel()
    max_lengths = np.where(indices < num_rollouts, av.metadata.max_new_tokens, 0).astype(np.int32)

    def get_inputs(step: int, state: GRPOState) -> tuple[Any, ...]:
        seeds = make_row_seeds(seed, num_padded, first_row=step * num_rollouts)[indices]
        batch = GRPOBatch(*shard_batch((sampler.read_batch(step)[0], seeds, max_lengths), mesh))
        if not config.retokenize:
            return batch, learning_rates
        completions = _sample_step(state.av.params, frozen, batch)
        return batch.vectors, _retokenize_rollouts(ar, tokenizer, completions), learning_rates

    def get_metrics(step: int, state: GRPOState, output: tuple[Metrics, Rollouts]) -> MetricValues:
        metrics = dict(fetch_scalar_metrics(step, state, output[0]))
        if (step + 1) % config.check_every == 0 or step + 1 == config.steps:
            vectors = np.repeat(sampler.read_batch(step)[0], group_size, axis=0)
            current_ar = ar.with_trainable_params(state.ar.params)
            targets = vectors[indices < num_rollouts]
            metrics |= _compute_text_metrics(current_ar, tokenizer, output[1], targets, variance)
        return metrics

    def validate(state: GRPOState) -> MetricValues:
        assert validator is not None
        policy = av.with_trainable_params(state.av.params)
        return validator(policy, ar.with_trainable_params(state.ar.params), ar)

    validation = Validation(config.eval_every, validate, SELECTION_METRIC) if validator else None
    step: Any = update_step if config.retokenize else grpo_step
    return TrainTask("rl", config.steps, step, state, frozen, get_inputs, get_metrics, validation)


def _parse_local_rows(
    ar: Reconstructor, tokenizer: Tokenizer, completions: Completions
) -> list[Explanation]:
    return parse_completions(tokenizer, get_local_rows(completions, ar.model.runtime.mesh))


def _retokenize_rollouts(
    ar: Reconstructor, tokenizer: Tokenizer, completions: Completions
) -> Rollouts:
    """Build the AR's prompts as kitft and EasyNLA do: decoded, and tokenized again on the host."""
    mesh = ar.model.runtime.mesh
    explanations = _parse_local_rows(ar, tokenizer, completions)
    prefix, rows = ar.encode(tokenizer, [explanation.text for explanation in explanations])
    longest = distributed.all_reduce_max(max(completions.tokens.shape[1], *map(len, rows)))
    closed = np.array([explanation.closed for explanation in explanations])
    tokens, lengths, closed = shard_batch(
        (*pad_rows(rows, round_to_bucket(longest, 4)), closed), mesh
    )
    prompts = ARPrompts(replicate(np.array(prefix, np.int32), mesh), tokens, lengths)
    return Rollouts(completions, prompts, closed)


def _compute_text_metrics(
    ar: Reconstructor,
    tokenizer: Tokenizer,
    rollouts: Rollouts,
    targets: Float[np.ndarray, "B D"],
    variance: float | None,
) -> MetricValues:
    """Score the rollouts' text as a user would, and measure the gap to their spliced ids.

    A policy could hide information in how it splits a text into tokens; the gap would show it.
    """
    explanations = _parse_local_rows(ar, tokenizer, rollouts.completions)[: len(targets)]
    texts = [explanation.text for explanation in explanations]
    prefix, rows = ar.encode(tokenizer, texts)
    errors = mse(reconstruct_vectors(ar, prefix, rows), targets)

    prompts = rollouts.prompts
    spliced_prefix = prompts.prefix.tolist()
    tokens, lengths = get_local_rows((prompts.tokens, prompts.lengths), ar.model.runtime.mesh)
    spliced = [ids[:length] for ids, length in zip(tokens.tolist(), lengths, strict=True)]
    differing = [i for i, row in enumerate(rows) if prefix + row != spliced_prefix + spliced[i]]
    predictions = reconstruct_vectors(ar, spliced_prefix, [spliced[i] for i in differing])
    gap = errors[differing].sum() - mse(predictions, targets[differing]).sum()

    local_totals = [len(rows), float(errors.sum()), float(gap), len(differing)]
    totals = np.sum(distributed.all_gather_object(local_totals), axis=0)
    text_mse, mean_gap, retokenized_rate = (totals[1:] / totals[0]).tolist()
    metrics: dict[str, float | str] = {
        "text_mse": text_mse,
        "splice_mse_gap": mean_gap,
        "retokenized_rate": retokenized_rate,
        "sample": next(iter(texts), ""),
    }
    if variance:
        metrics["text_fve"] = float(convert_mse_to_fve(text_mse, variance))
    return metrics
