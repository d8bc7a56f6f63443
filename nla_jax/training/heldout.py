"""The held-out split, divided into a validation set for RL and a test set for the final metrics."""

from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nla_jax.autoencoder.metrics import compute_chunked_variance
from nla_jax.data.activations import DOCUMENT_COLUMN, VECTOR_COLUMN, ActivationDataset, get_vectors
from nla_jax.data.decontamination import TrainingDocumentIndex, get_row_documents
from nla_jax.progress import logger
from nla_jax.runtime import distributed
from nla_jax.storage.parquet import ParquetRows
from nla_jax.training.context import TrainingContext


def load_heldout_rows(
    run: TrainingContext, validation: bool
) -> tuple[ActivationDataset | None, float | None]:
    """Load one held-out set, without texts that the run or its initial checkpoints trained on.

    Args:
        run: A run whose splits have been extracted.
        validation: True for the validation set, False for the test set.

    Returns:
        The set, or None if it is empty, and the variance of the whole held-out split.
    """
    table = _read_set(run, validation)
    variance = compute_split_variance(run, "heldout")
    if not len(table):
        return None, variance
    dataset = ActivationDataset.from_table(table)
    is_unseen = distributed.run_on_main_process(
        lambda: index_training_documents(run).compute_unseen_mask(get_row_documents(dataset))
    )
    if not all(is_unseen):
        logger.warning(
            f"left out {is_unseen.count(False)} held-out rows from documents that were trained on"
        )
    return dataset.take(np.flatnonzero(is_unseen)) if any(is_unseen) else None, variance


def index_training_documents(run: TrainingContext) -> TrainingDocumentIndex:
    """Index the run's training splits, and those of the checkpoints that it started from."""
    return TrainingDocumentIndex.from_nlas(run.initial_checkpoints.values(), run.directory)


def compute_split_variance(run: TrainingContext, split: str) -> float | None:
    """Compute the variance of a split's normalized vectors on the main process."""
    return distributed.run_on_main_process(
        lambda: compute_chunked_variance(
            map(get_vectors, ParquetRows(run.run_directory.get_data_path(split), [VECTOR_COLUMN]))
        )
    )


def _read_set(run: TrainingContext, validation: bool) -> pa.Table:
    rows = ParquetRows(run.run_directory.get_data_path("heldout"))
    validation_ids = pa.array(_select_validation_ids(run), rows.schema.field(DOCUMENT_COLUMN).type)
    max_rows = run.config.rl.eval_rows if validation else run.config.eval.limit
    tables = []
    for table in rows:
        is_validation = pc.is_in(table[DOCUMENT_COLUMN], validation_ids)
        tables.append(table.filter(pc.equal(is_validation, validation)))
        if max_rows and sum(map(len, tables)) >= max_rows:
            break
    return pa.concat_tables(tables).slice(0, max_rows)


def _select_validation_ids(run: TrainingContext) -> list[str]:
    """Select the last documents, until they have `rl.eval_rows` rows or are half of all."""
    config = run.config.rl
    if not (config.steps and config.eval_every):
        return []
    tables = ParquetRows(run.run_directory.get_data_path("heldout"), [DOCUMENT_COLUMN])
    row_counts = Counter(id_ for table in tables for id_ in table[DOCUMENT_COLUMN].to_pylist())
    selected_ids = []
    num_rows = 0
    for document_id in islice(reversed(row_counts), len(row_counts) // 2):
        if num_rows >= config.eval_rows:
            break
        selected_ids.append(document_id)
        num_rows += row_counts[document_id]
    return selected_ids
