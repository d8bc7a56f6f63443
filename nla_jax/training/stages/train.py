"""The AV SFT, AR SFT and RL stages. Each saves its result as an NLA checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nla_jax.autoencoder.nla import NLA
from nla_jax.autoencoder.reconstructor import Reconstructor, reconstruct_vectors
from nla_jax.autoencoder.verbalizer import Verbalizer
from nla_jax.checkpoints.native import FINAL_NLA_DIRECTORY
from nla_jax.data.activations import EXPLANATION_COLUMN, VECTOR_COLUMN, get_vectors
from nla_jax.data.record_store import RecordStore
from nla_jax.data.splits import get_step_row_indices
from nla_jax.errors import InputError
from nla_jax.models.lora import add_lora, unfreeze_params
from nla_jax.models.params import VALUE_HEAD, LayerSelection, Model, Params, shard_params
from nla_jax.progress import logger
from nla_jax.runtime import distributed
from nla_jax.storage.files import remove_path
from nla_jax.storage.parquet import ParquetRows
from nla_jax.training.checkpointing import CheckpointManager
from nla_jax.training.context import TrainingContext
from nla_jax.training.data_loader import BatchSampler, DataLoader
from nla_jax.training.grpo.task import make_grpo_task
from nla_jax.training.grpo.validation import RLValidator
from nla_jax.training.initialization import fit_head
from nla_jax.training.run_directory import BEST_NLA_DIRECTORY
from nla_jax.training.sft_tasks import encode_responses, make_ar_sft_task, make_av_sft_task
from nla_jax.training.stages.evaluate import open_run_nla, save_run_nla
from nla_jax.training.stages.label import label_with_av
from nla_jax.training.trainer import TrainTask, delete_arrays, run_training

INITIAL_HEAD_FIT_ROWS = 256  # Enough to train against; the head is fitted again afterwards.


def train_av(context: TrainingContext) -> None:
    """Train the AV to write the labelled explanations, and save it as `av_sft/`."""
    config = context.config
    selection = LayerSelection(context.base_model.config.num_hidden_layers)
    model, frozen_params = _initialize_model(context, "av", selection)
    if config.av_sft.steps == 0:
        save_run_nla(context, "av_sft", {"av": frozen_params | model.trainable_params})
        return
    data_path = context.get_labelled_path("av_sft")
    with _open_sampler(context, "av_sft", data_path, EXPLANATION_COLUMN) as sampler:
        loader = DataLoader(
            sampler, partial(encode_responses, context.tokenizer, context.av_metadata)
        )
        if loader.median_length > config.av.max_new_tokens:
            raise InputError(
                f"most explanations need {loader.median_length} tokens or more; "
                f"raise av.max_new_tokens from {config.av.max_new_tokens}"
            )
        task = make_av_sft_task(Verbalizer(model, context.av_metadata), loader, config.av_sft)
        state, _ = _run_task(context, task)
        save_run_nla(context, "av_sft", {"av": frozen_params | state.params})


def train_ar(context: TrainingContext) -> None:
    """Train the AR to reconstruct vectors from explanations, and save it as `ar_sft/`."""
    config = context.config.ar_sft
    if config.own_texts and config.steps != 0:
        label_with_av(context, "ar_sft")
    selection = LayerSelection(context.layer + 1, context.ar_metadata.final_norm, lm_head=False)
    model, frozen_params = _initialize_model(context, "ar", selection)
    identity = np.eye(model.config.hidden_size, dtype=np.float32)
    params = shard_params({VALUE_HEAD: identity}, context.runtime.mesh) | model.trainable_params
    ar = Reconstructor(model.with_trainable_params(params), context.layer, context.ar_metadata)
    if config.steps == 0:
        save_run_nla(context, "ar_sft", {"ar": frozen_params | params})
        return
    data_path = context.get_labelled_path("ar_sft")
    with _open_sampler(context, "ar_sft", data_path, EXPLANATION_COLUMN) as sampler:
        if config.head_fit_rows:
            # A fitted head stays frozen while the body trains.
            body = {name: param for name, param in params.items() if name != VALUE_HEAD}
            num_rows = min(INITIAL_HEAD_FIT_ROWS, config.head_fit_rows)
            head = _fit_ar_head(context, ar.with_trainable_params(body), sampler, num_rows)
            model = replace(model, frozen_params=model.frozen_params | head, trainable_params=body)
            ar = replace(ar, model=model)
        loader = DataLoader(sampler, partial(ar.encode, context.tokenizer))
        params = _run_task(context, make_ar_sft_task(ar, loader, config))[0].params
        if config.head_fit_rows:
            trained_ar = ar.with_trainable_params(params)
            params = params | _fit_ar_head(context, trained_ar, sampler, config.head_fit_rows)
        save_run_nla(context, "ar_sft", {"ar": frozen_params | params})


def train_rl(context: TrainingContext) -> None:
    """Run GRPO from the SFT checkpoints, and save the final NLA and the best one."""
    config = context.config
    mesh = context.runtime.mesh
    sft_av = open_run_nla(context, "av_sft")
    sft_ar = open_run_nla(context, "ar_sft")
    sft_weights = {
        "av": sft_av.checkpoint.components["av"],
        "ar": sft_ar.checkpoint.components["ar"],
    }
    av = sft_av.load_verbalizer(trainable=True)
    ar = sft_ar.load_reconstructor(trainable=True)
    av_frozen_params = _get_saved_frozen_params(sft_av, "av", av.model)
    ar_frozen_params = _get_saved_frozen_params(sft_ar, "ar", ar.model)

    def save(name: str, av_params: Params, ar_params: Params) -> None:
        components = {"av": av_frozen_params | av_params, "ar": ar_frozen_params | ar_params}
        if config.rl.steps:
            components["frozen_ar"] = sft_weights["ar"].load(mesh)
        save_run_nla(context, name, components)

    if not config.rl.steps:
        save(FINAL_NLA_DIRECTORY, av.model.trainable_params, ar.model.trainable_params)
        return
    uses_base_model = not all(weights.is_full_model for weights in sft_weights.values())
    validator = RLValidator.create(context, keep_base_loaded=uses_base_model)
    best_directory = context.directory / BEST_NLA_DIRECTORY
    with _open_sampler(context, "rl", context.run_directory.get_data_path("rl")) as sampler:
        seed = config.get_seed("rollouts")
        state, checkpoints = _run_task(
            context, make_grpo_task(av, ar, context.tokenizer, sampler, config.rl, seed, validator)
        )
        delete_arrays((state.av.optimizer_state, state.ar.optimizer_state))
        best_step = checkpoints.best_step
        if best_step and best_step != config.rl.steps:
            best_state = checkpoints.restore(best_step)
            delete_arrays((best_state.av.optimizer_state, best_state.ar.optimizer_state))
            save(BEST_NLA_DIRECTORY, best_state.av.params, best_state.ar.params)
            logger.warning(f"step {best_step} was the best under the frozen AR: {best_directory}")
        elif validator and not best_step:
            save_run_nla(
                context,
                BEST_NLA_DIRECTORY,
                {name: weights.load(mesh) for name, weights in sft_weights.items()},
            )
            logger.warning(f"no step beat the SFT checkpoint under the frozen AR: {best_directory}")
        save(FINAL_NLA_DIRECTORY, state.av.params, state.ar.params)


def _initialize_model(
    context: TrainingContext, component: str, selection: LayerSelection
) -> tuple[Model, Params]:
    """Return the model that SFT starts from, and the frozen parameters to save with its result."""
    lora = getattr(context.config, component).lora
    checkpoint = context.initial_checkpoints.get(component)
    if checkpoint:
        nla = NLA(checkpoint, context.runtime)
        load = nla.load_verbalizer if component == "av" else nla.load_reconstructor
        model = load(trainable=lora is None).model
    else:
        model = context.base
    if lora is None:
        model = unfreeze_params(model, selection) if model.frozen_params else model
    elif not (checkpoint and checkpoint.components[component].has_adapters):
        seed = context.config.get_seed("init") + (1 if component == "ar" else 0)
        model = add_lora(model, selection.num_layers, lora.rank, lora.scale, seed, lora.targets)
    context.release_base_model()
    return model, _get_saved_frozen_params(nla, component, model) if checkpoint else {}


def _get_saved_frozen_params(nla: NLA, component: str, model: Model) -> Params:
    """Return the frozen parameters unless they are the base model's, which are never saved."""
    return model.frozen_params if nla.checkpoint.components[component].is_full_model else {}


def _fit_ar_head(
    context: TrainingContext, ar: Reconstructor, sampler: BatchSampler, num_rows: int
) -> Params:
    """Fit the head on the last rows of the first epoch, which training has seen least."""
    records = sampler.rows
    num_rows = min(num_rows, len(records))
    indices = get_step_row_indices(
        0, num_rows, len(records), sampler.seed, first=len(records) - num_rows
    )
    vectors, texts = records.take(indices)
    features = reconstruct_vectors(ar, *ar.encode(context.tokenizer, texts), head=False)
    return shard_params({VALUE_HEAD: fit_head(features, vectors)}, context.runtime.mesh)


@contextmanager
def _open_sampler(
    context: TrainingContext, stage: str, data_path: Path, text_column: str | None = None
) -> Iterator[BatchSampler]:
    """Sample from a parquet file through a record store, which is deleted after the stage."""
    store_directory = data_path.with_name(f".{data_path.stem}.rows")

    def write_store() -> None:
        if RecordStore.exists(store_directory):
            return
        tables = ParquetRows(data_path, [VECTOR_COLUMN, text_column or VECTOR_COLUMN])
        chunks = (
            (
                get_vectors(table),
                table[text_column].to_pylist() if text_column else [""] * len(table),
            )
            for table in tables
        )
        RecordStore.write(store_directory, chunks)

    distributed.run_on_main_process(write_store)
    plan = context.parallelism_plan.stages[stage]
    seed = context.config.get_seed("rl_order" if stage == "rl" else "sft_order")
    records = RecordStore.open(store_directory)
    yield BatchSampler(
        records, plan.workload.batch_size, plan.microbatches, seed, context.runtime.mesh
    )
    distributed.run_on_main_process(lambda: remove_path(store_directory))


def _run_task(context: TrainingContext, task: TrainTask) -> tuple[Any, CheckpointManager]:
    config = context.config
    return run_training(task, context.directory, config.save_seconds, config.keep_checkpoints)
