"""Supervised training as a `TrainTask`. A task takes ownership of the trainable parameters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nla_jax.arithmetic import ceil_divide
from nla_jax.autoencoder.explanation import wrap_in_tags
from nla_jax.autoencoder.reconstructor import ARPrompts, Reconstructor
from nla_jax.autoencoder.verbalizer import Verbalizer
from nla_jax.checkpoints.huggingface.tokenizer import Tokenizer
from nla_jax.checkpoints.metadata import VerbalizerMetadata
from nla_jax.models.transformer import should_share_prefix
from nla_jax.runtime.sharding import replicate
from nla_jax.training.config import AVSFTConfig, SFTConfig
from nla_jax.training.data_loader import DataLoader, ExcerptLoader
from nla_jax.training.optimizer import TrainState
from nla_jax.training.sft import ARBatch, AVBatch, sft_step
from nla_jax.training.trainer import TrainTask


def encode_responses(
    tokenizer: Tokenizer, av: VerbalizerMetadata, explanations: Sequence[str]
) -> tuple[list[int], list[list[int]]]:
    """Tokenize the AV's targets, as an `Encoder`. The stop token teaches it to end."""
    end_of_turn_id = tokenizer.end_of_turn_id
    stop_id = end_of_turn_id if end_of_turn_id in av.stop_ids else av.stop_ids[0]
    rows = tokenizer.encode_all([wrap_in_tags(text) for text in explanations])
    return [], [[*ids, stop_id] for ids in rows]


def make_av_sft_task(av: Verbalizer, loader: DataLoader, config: AVSFTConfig) -> TrainTask:
    """Create the AV's task. Any excerpt steps precede each step on whole responses."""
    mesh, sampler, margin = av.model.runtime.mesh, loader.sampler, config.repeat_margin
    steps_per_cycle = 1 + config.drills_per_step
    rows_per_cycle = sampler.batch_size + config.drills_per_step * config.drill_batch_size
    num_steps = steps_per_cycle * (config.steps or ceil_divide(len(sampler.rows), rows_per_cycle))
    learning_rates = config.compute_learning_rates(num_steps)
    excerpts = ExcerptLoader(loader, config.drill_batch_size) if config.drills_per_step else None
    packing = loader.fit_packing_shape(av.response_shift)

    def get_inputs(step: int, _state: TrainState) -> tuple[Any, ...]:
        cycle, phase = divmod(step, steps_per_cycle)
        learning_rate = replicate(learning_rates[step], mesh)
        if excerpts and phase < steps_per_cycle - 1:
            return replace(excerpts.get_batch(step - cycle), repeat_margin=margin), learning_rate
        _, vectors, tokens, lengths = loader.get_batch(cycle)
        mean_over_rows = config.mean_over == "rows"
        return AVBatch(vectors, tokens, lengths, packing, mean_over_rows, margin), learning_rate

    state = TrainState.create(av.model.trainable_params, mesh)
    model = av.model.with_trainable_params({}).with_rematerialization(
        sampler.microbatches.rematerialize
    )
    return TrainTask("av_sft", num_steps, sft_step, state, replace(av, model=model), get_inputs)


def make_ar_sft_task(ar: Reconstructor, loader: DataLoader, config: SFTConfig) -> TrainTask:
    mesh, sampler = ar.model.runtime.mesh, loader.sampler
    num_steps = config.steps or sampler.steps_per_epoch
    learning_rates = config.compute_learning_rates(num_steps)
    batch_size = sampler.microbatches.padded_batch_size
    is_shared = should_share_prefix(ar.model, loader.prefix_length, batch_size)
    packing = loader.fit_packing_shape(0 if is_shared else loader.prefix_length)

    def get_inputs(step: int, _state: TrainState) -> tuple[Any, ...]:
        prefix, vectors, tokens, lengths = loader.get_batch(step)
        batch = ARBatch(vectors, ARPrompts(prefix, tokens, lengths), packing)
        return batch, replicate(learning_rates[step], mesh)

    state = TrainState.create(ar.model.trainable_params, mesh)
    model = ar.model.with_trainable_params({}).with_rematerialization(
        sampler.microbatches.rematerialize
    )
    return TrainTask("ar_sft", num_steps, sft_step, state, replace(ar, model=model), get_inputs)
