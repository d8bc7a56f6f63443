"""Saving and opening the NLAs of a run, and the stage that evaluates the final one."""

from collections.abc import Mapping
from contextlib import ExitStack
from itertools import repeat
from typing import Any

import numpy as np

from nla_jax.autoencoder.metrics import convert_mse_to_fve
from nla_jax.autoencoder.nla import NLA
from nla_jax.checkpoints.native import (
    FINAL_NLA_DIRECTORY,
    load_native_checkpoint,
    load_sft_checkpoint,
    save_nla,
)
from nla_jax.data.activations import ActivationDataset
from nla_jax.data.decontamination import TrainingDocumentIndex
from nla_jax.errors import InputError
from nla_jax.evaluation.round_trip import DecodingConfig, Evaluation, evaluate, run_round_trips
from nla_jax.models.params import Params
from nla_jax.reporting.statistics import compute_paired_difference
from nla_jax.runtime import distributed
from nla_jax.storage.files import write_json, write_jsonl
from nla_jax.training.context import TrainingContext
from nla_jax.training.heldout import compute_split_variance, load_heldout_rows
from nla_jax.training.run_directory import ROWS_FILE, SUMMARY_FILE

CONTEXT_CHARACTERS = 200


def save_run_nla(context: TrainingContext, name: str, components: Mapping[str, Params]) -> None:
    """Save an NLA checkpoint in the run directory. This is collective.

    Args:
        context: The run.
        name: The subdirectory to write.
        components: The parameters of `av`, `ar` or `frozen_ar`.

    Raises:
        InputError: If the subdirectory has files of the user's, or a write fails.
    """
    distributed.run_on_main_process(lambda: context.run_directory.check_replaceable(name))
    trained_on = frozenset[str]()
    if distributed.is_main_process():  # Only this process writes the digests.
        index = TrainingDocumentIndex.from_nlas(
            context.initial_checkpoints.values(), context.directory
        )
        trained_on = index.export_digests()
    splits = [split for split in context.config.get_used_splits() if split != "heldout"]
    variance_split = "ar_sft" if "ar_sft" in splits else next(iter(splits), "heldout")
    variance = compute_split_variance(context, variance_split)
    metadata = context.build_metadata(variance, f"the run's {variance_split} rows")
    save_nla(context.directory / name, metadata, context.base_model, components.items(), trained_on)


def open_run_nla(context: TrainingContext, name: str) -> NLA:
    """Open a saved NLA of the run. Later stages use this, so a faulty save cannot go unnoticed."""
    checkpoint = load_native_checkpoint(context.directory / name, context.base_model)
    return NLA(checkpoint, context.runtime)


def evaluate_run(context: TrainingContext) -> None:
    """Evaluate the final NLA on the held-out rows, and write `eval_rows.jsonl` and `eval.json`."""
    config = context.config
    directory = context.directory
    dataset, variance = load_heldout_rows(context, validation=False)
    if dataset is None:
        raise InputError("the `start` checkpoint was trained on every held-out document")
    decoding = DecodingConfig(config.eval.temperature, seed=config.seed)
    # The SFT round trips stay cached until both files are written.
    with ExitStack() as stack:
        sft_rows = None
        if config.rl.steps:
            sft_nla = NLA(load_sft_checkpoint(directory, context.base_model), context.runtime)
            sft_rows = stack.enter_context(
                run_round_trips(sft_nla, dataset.vectors, decoding, None, directory / "sft_rows")
            )
            sft_nla.release()
        result = evaluate(
            open_run_nla(context, FINAL_NLA_DIRECTORY),
            dataset.vectors,
            dataset.documents,
            dataset.contexts,
            variance=variance,
            variance_source="all held-out rows",
            decoding=decoding,
            output=directory / ROWS_FILE,
        )
        summary = result.summary | {"rl_gain": None}
        if sft_rows:
            for row, sft_row in zip(result.rows, sft_rows, strict=True):
                row |= {"sft_explanation": sft_row["explanation"], "sft_mse": sft_row["mse"]}
            summary["rl_gain"] = _compute_rl_gain(result, dataset, config.seed)
        rows = [
            {"doc_id": document_id, "context": text[-CONTEXT_CHARACTERS:], **row}
            for document_id, text, row in zip(
                dataset.documents or (), dataset.contexts or repeat(""), result.rows, strict=False
            )
        ]
        distributed.run_on_main_process(lambda: write_jsonl(directory / ROWS_FILE, rows))
        distributed.run_on_main_process(lambda: write_json(directory / SUMMARY_FILE, summary))


def _compute_rl_gain(result: Evaluation, dataset: ActivationDataset, seed: int) -> dict[str, Any]:
    """Compute the paired FVE gain over the SFT checkpoint, from rows that have `sft_mse`."""
    variance = result.summary["variance"]

    def compute_gain(mse_key: str) -> dict[str, Any] | None:
        differences = [(row["sft_mse"] - row[mse_key]) / variance for row in result.rows]
        return compute_paired_difference(differences, seed, dataset.documents)

    sft_mse = np.mean([row["sft_mse"] for row in result.rows])
    return {
        "sft_fve": float(convert_mse_to_fve(sft_mse, variance)),
        "own_ar": compute_gain("mse"),
        "frozen_ar": compute_gain("mse_frozen_ar"),
    }
